"""What is computed, and the code that computes it. Nothing here imports the rest of gpuact."""
