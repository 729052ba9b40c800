"""Training steps of a Llama-shaped model with random weights, stock beside `gpuact.nn.patch`.

python benchmarks/llama.py                  # 4 layers of width 512, 1,024 tokens
python benchmarks/llama.py --device cuda    # 1.2 billion parameters, 8,192 tokens
"""

import argparse
import copy
import math
import statistics
import time
from itertools import accumulate
from typing import NamedTuple

import torch
import transformers

import gpuact.nn

VOCABULARY = 128_256
LOSS_TOLERANCE = 2e-3  # relative: half a bfloat16 step


class Job(NamedTuple):
    layers: int
    width: int
    batch: tuple[int, int]
    least_speedup: float
    least_saving: float


JOBS = {"cpu": Job(4, 512, (1, 1024), 1.0, 0.55), "cuda": Job(16, 2048, (4, 2048), 1.1, 0.30)}


def llama(job: Job, device: str) -> torch.nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=job.layers,
        hidden_size=job.width,
        intermediate_size=4 * job.width,
        num_attention_heads=job.width // 64,
        num_key_value_heads=job.width // 256,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def step(model: torch.nn.Module, tokens: torch.Tensor) -> float:
    """One step of SGD, which has no state to count. Reading the loss waits for the device."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def peak_bytes(model: torch.nn.Module, tokens: torch.Tensor) -> int:
    """The most that a step takes from torch's allocator, beyond what was held before it."""
    if tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(model, tokens)
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step(model, tokens)
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=JOBS, default="cpu")
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one to warm up")
    options = parser.parse_args()
    job = JOBS[options.device]

    torch.manual_seed(0)
    stock = llama(job, options.device)
    models = {"stock": stock, "patched": copy.deepcopy(stock)}
    tokens = torch.randint(VOCABULARY, job.batch, device=options.device)
    where = torch.cuda.get_device_name() if tokens.is_cuda else f"{torch.get_num_threads()} CPU threads"
    print(f"{stock.num_parameters():,} parameters, {tokens.numel():,} tokens, bfloat16, on {where}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n")
    print(gpuact.nn.patch(models["patched"]), end="\n\n")

    # The models take turns, so that a change in the machine's load falls on both.
    seconds = {name: [] for name in models}
    for index in range(1 + options.steps):
        losses = {}
        for name, model in models.items():
            start = time.perf_counter()
            losses[name] = step(model, tokens)
            seconds[name].append(time.perf_counter() - start)
        print(f"step {index}: loss {losses['stock']:.4f} stock, {losses['patched']:.4f} patched")
        if not math.isclose(*losses.values(), rel_tol=LOSS_TOLERANCE):
            raise SystemExit("the losses differ")

    median = {name: statistics.median(seconds[name][1:]) for name in models}
    peak = {name: peak_bytes(model, tokens) for name, model in models.items()}
    print(f"\n{'':8}{'step':>12}{'peak beyond the weights':>26}")
    for name in models:
        print(f"{name:8}{1e3 * median[name]:9.0f} ms{peak[name] / 2**30:22.2f} GiB")
    speedup, saving = median["stock"] / median["patched"], 1 - peak["patched"] / peak["stock"]
    verdict = {True: "met", False: "MISSED"}
    print(f"\n{speedup:.2f}x as fast; target {job.least_speedup}x: {verdict[speedup >= job.least_speedup]}")
    print(f"{saving:.0%} less memory; target {job.least_saving:.0%}: {verdict[saving >= job.least_saving]}")


if __name__ == "__main__":
    main()
