"""distilgpt2's forward pass on NumPy, or on CuPy where there is a GPU: with gpuact, and without.

Matrix products take most of a transformer's time, and gpuact leaves them alone, so the total barely moves.

    pip install torch transformers
    python examples/distilgpt2.py
"""

import math
import statistics
import time
from collections import Counter
from contextlib import contextmanager

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gpuact as ga

try:
    import cupy as xp

    wait = xp.cuda.Device().synchronize
except (ImportError, RuntimeError):
    xp, wait = np, lambda: None

MODEL = "distilbert/distilgpt2"
PROMPT = "The quick brown fox jumps over the lazy dog. " * 25 + "The quick brown fox jumps over the"
ROUNDS = 9


# Careful array code: in place where it can be, x*x*x for x**3, and Python floats, which keep float32.


def plain_bias_gelu(x, bias):
    x += bias
    return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def plain_softmax(x):
    x -= x.max(axis=-1, keepdims=True)
    xp.exp(x, out=x)
    x /= x.sum(axis=-1, keepdims=True)
    return x


VARIANTS = {
    f"careful {xp.__name__}": (plain_bias_gelu, plain_softmax),
    "gpuact": (lambda x, bias: ga.bias_act(x, bias, activation="gelu_new", out=x), ga.softmax.inplace),
}


def forward(config, weights, tokens, bias_gelu, softmax):
    """The logits for every position, and the seconds that each kind of work took."""
    seconds = Counter()

    @contextmanager
    def timing(kind):
        wait()
        start = time.perf_counter()
        yield
        wait()
        seconds[kind] += time.perf_counter() - start

    matmul = timing("matmul")(xp.matmul)
    bias_gelu, softmax = map(timing("activations"), (bias_gelu, softmax))

    def linear(x, name):
        return matmul(x, weights[f"{name}.weight"]) + weights[f"{name}.bias"]

    def layer_norm(x, name):
        scale = 1 / xp.sqrt(x.var(axis=-1, keepdims=True) + config.layer_norm_epsilon)
        return (x - x.mean(axis=-1, keepdims=True)) * scale * weights[f"{name}.weight"] + weights[
            f"{name}.bias"
        ]

    def attention(x, name):
        q, k, v = linear(x, f"{name}.c_attn").reshape(length, 3, config.n_head, -1).transpose(1, 2, 0, 3)
        scores = matmul(q / math.sqrt(q.shape[-1]), k.swapaxes(1, 2))
        scores += future
        return linear(matmul(softmax(scores), v).swapaxes(0, 1).reshape(length, -1), f"{name}.c_proj")

    def mlp(x, name):
        hidden = bias_gelu(matmul(x, weights[f"{name}.c_fc.weight"]), weights[f"{name}.c_fc.bias"])
        return linear(hidden, f"{name}.c_proj")

    with timing("total"):
        length = len(tokens)
        future = xp.triu(xp.full((length, length), -math.inf, np.float32), 1)
        x = weights["wte.weight"][tokens] + weights["wpe.weight"][:length]
        for block in range(config.n_layer):
            x += attention(layer_norm(x, f"h.{block}.ln_1"), f"h.{block}.attn")
            x += mlp(layer_norm(x, f"h.{block}.ln_2"), f"h.{block}.mlp")
        logits = matmul(layer_norm(x, "ln_f"), weights["wte.weight"].T)
    return logits, seconds


def main():
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    tokens = tokenizer.encode(PROMPT)
    with torch.no_grad():
        expected = xp.asarray(model(torch.tensor([tokens])).logits[0].numpy())
    weights = {name: xp.asarray(value.numpy()) for name, value in model.transformer.state_dict().items()}
    inputs = model.config, weights, xp.asarray(tokens)

    print(f"{len(tokens)} tokens, float32, on {xp.__name__}")
    for name, functions in VARIANTS.items():
        logits, _ = forward(*inputs, *functions)
        error, word = float(abs(logits - expected).max()), tokenizer.decode(int(logits[-1].argmax()))
        print(f"{name}: predicts {word!r}; logits within {error:.1e} of transformers'")
        assert error < 5e-3

    # The variants take turns, so that a change in the machine's load falls on both.
    rounds = [{name: forward(*inputs, *fs)[1] for name, fs in VARIANTS.items()} for _ in range(ROUNDS)]
    print(f"\n{f'median of {ROUNDS}':<16}{'total':>11}{'activations':>14}{'matmul':>11}{'matmul share':>15}")
    for name in VARIANTS:
        total, activations, matmul = (
            1e3 * statistics.median(seconds[name][kind] for seconds in rounds)
            for kind in ("total", "activations", "matmul")
        )
        print(f"{name:<16}{total:>8.1f} ms{activations:>11.1f} ms{matmul:>8.1f} ms{matmul / total:>15.0%}")


if __name__ == "__main__":
    main()
