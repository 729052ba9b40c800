"""Fine-tunes a small pretrained language model twice: as it comes, and with one added line.

pip install torch transformers
python examples/finetune.py
python examples/finetune.py --steps 2 --batch 1 --length 32    # a quick look
"""

import argparse
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gpuact.nn

TEXT = "\n".join(topics.values())  # Python's language reference, which every installation has


def finetune(options, use_gpuact):
    """The loss and the seconds of each step, and the peak memory in bytes."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model).to(options.device).train()
    if use_gpuact:
        print(gpuact.nn.patch(model))  # the added line

    size = options.steps * options.batch * options.length
    tokens = AutoTokenizer.from_pretrained(options.model).encode(TEXT, verbose=False)
    batches = torch.tensor(tokens)[torch.arange(size) % len(tokens)].view(options.steps, options.batch, -1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    losses, seconds = [], []
    for batch in batches.to(options.device):
        start = time.perf_counter()
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, seconds, peak_bytes(options.device)


def peak_bytes(device):
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--steps", type=int, default=10, help="at least 2, since the first is not timed")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")

    # Each run has a process of its own, so that its peak memory is its own.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        runs = {
            name: pool.submit(finetune, options, name == "gpuact").result() for name in ("stock", "gpuact")
        }

    tokens = options.batch * options.length
    print(f"\n{options.model}, {options.steps} steps of {tokens} tokens, on {options.device}")
    print(f"{'':8}{'first loss':>12}{'last loss':>12}{'step':>12}{'peak memory':>14}")
    for name, (losses, seconds, peak) in runs.items():
        step = 1e3 * statistics.median(seconds[1:])
        print(f"{name:8}{losses[0]:12.4f}{losses[-1]:12.4f}{step:9.0f} ms{peak / 2**30:10.2f} GiB")
    torch.testing.assert_close(runs["gpuact"][0], runs["stock"][0], rtol=1e-2, atol=0)


if __name__ == "__main__":
    main()
