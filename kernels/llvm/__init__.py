"""From a graph to LLVM IR: what the two backends share."""
