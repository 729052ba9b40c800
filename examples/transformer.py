"""Train a small transformer on NumPy or CuPy arrays alone, with no autograd.

gpuact does the causal attention softmax, the MLP's packed SwiGLU and the loss. The model learns to repeat a
random sequence backwards, which takes attention: guessing has a loss of log 16 = 2.77.

    python examples/transformer.py [--cupy] [--steps N]
"""

import argparse
import importlib
import time

import numpy as np

import gpuact as ga

SYMBOLS, SEQUENCE, BATCH = 16, 12, 32
WIDTH, HEADS, HIDDEN, LAYERS = 64, 4, 128, 2
IGNORED = -100

attend = ga.softmax.bind(scale=(WIDTH // HEADS) ** -0.5, causal=True)
swiglu = ga.glu.bind(activation="silu", gate="first")


def make_batch(random):
    """A sequence and then its mirror image. Only the second half can be predicted, so only that is scored."""
    sequence = random.integers(SYMBOLS, size=(BATCH, SEQUENCE))
    text = np.concatenate([sequence, sequence[:, ::-1]], axis=1)
    return text[:, :-1], np.where(np.arange(1, 2 * SEQUENCE) < SEQUENCE, IGNORED, text[:, 1:])


def make_weights(random):
    def normal(rows, columns, spread=None):
        return random.standard_normal((rows, columns), np.float32) * (spread or rows**-0.5)

    weights = {
        "symbols": normal(SYMBOLS, WIDTH, 0.5),
        "positions": normal(2 * SEQUENCE - 1, WIDTH, 0.5),
        "head": normal(WIDTH, SYMBOLS, 0.02),
    }
    for layer in range(LAYERS):
        weights[layer, "qkv"] = normal(WIDTH, 3 * WIDTH)
        weights[layer, "mix"] = normal(WIDTH, WIDTH, 0.02)
        weights[layer, "up"] = normal(WIDTH, 2 * HIDDEN)
        weights[layer, "down"] = normal(HIDDEN, WIDTH, 0.02)
    return weights


class Model:
    """Like `vjp`, each part returns its output and a function from dy to dx, which also fills `gradients`."""

    def __init__(self, xp, weights):
        self.xp, self.weights, self.gradients = xp, {name: xp.asarray(w) for name, w in weights.items()}, {}

    def loss(self, tokens, labels):
        """One pass forward and one back. Hidden states have a row for each token of the batch."""
        embedded = self.weights["symbols"][tokens] + self.weights["positions"]
        x, pullbacks = embedded.reshape(-1, WIDTH), []
        for layer in range(LAYERS):
            for block in self.attention, self.mlp:
                change, back = block(x, layer)
                x = x + change
                pullbacks.append(back)
        logits, head_back = self.normed_linear(x, "head")

        # The gradient takes the place of the logits, which in a real model are the largest array.
        loss, dlogits = ga.cross_entropy.value_and_grad(logits, labels.ravel(), out=logits)

        dx = head_back(dlogits)
        for back in reversed(pullbacks):
            dx = dx + back(dx)
        self.gradients["symbols"] = self.xp.eye(SYMBOLS, dtype=dx.dtype)[tokens.ravel()].T @ dx
        self.gradients["positions"] = dx.reshape(embedded.shape).sum(axis=0)
        return loss

    def attention(self, x, layer):
        packed, qkv_back = self.normed_linear(x, (layer, "qkv"))
        heads = to_heads(packed)
        q, k, v = heads[:, :HEADS], heads[:, HEADS : 2 * HEADS], heads[:, 2 * HEADS :]
        scores = q @ k.swapaxes(2, 3)
        p, attend_back = attend.vjp(scores, out=scores)
        y, mix_back = self.linear(from_heads(p @ v), (layer, "mix"))

        def back(dy):
            dmixed = to_heads(mix_back(dy))
            dscores = attend_back(dmixed @ v.swapaxes(2, 3))
            dq, dk, dv = dscores @ k, dscores.swapaxes(2, 3) @ q, p.swapaxes(2, 3) @ dmixed
            return qkv_back(from_heads(self.xp.concatenate([dq, dk, dv], axis=1)))

        return y, back

    def mlp(self, x, layer):
        packed, up_back = self.normed_linear(x, (layer, "up"))
        hidden, swiglu_back = swiglu.vjp(packed)
        y, down_back = self.linear(hidden, (layer, "down"))
        return y, lambda dy: up_back(swiglu_back(down_back(dy)))

    def normed_linear(self, x, name):
        """RMS normalisation, then a linear layer."""
        rms = self.xp.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-6)
        unit = x / rms
        y, linear_back = self.linear(unit, name)

        def back(dy):
            dunit = linear_back(dy)
            return (dunit - unit * (unit * dunit).mean(axis=1, keepdims=True)) / rms

        return y, back

    def linear(self, x, name):
        def back(dy):
            self.gradients[name] = x.T @ dy
            return dy @ self.weights[name].T

        return x @ self.weights[name], back


def to_heads(x):
    """To (batch, head, position, feature)."""
    return x.reshape(BATCH, 2 * SEQUENCE - 1, -1, WIDTH // HEADS).swapaxes(1, 2)


def from_heads(x):
    return x.swapaxes(1, 2).reshape(BATCH * (2 * SEQUENCE - 1), -1)


def train(xp, steps, rate=3e-3):
    """With Adam."""
    random = np.random.default_rng(0)
    model, start = Model(xp, make_weights(random)), time.perf_counter()
    means, squares = dict.fromkeys(model.weights, 0), dict.fromkeys(model.weights, 0)
    for step in range(1, steps + 1):
        loss = model.loss(*map(xp.asarray, make_batch(random)))
        for name, gradient in model.gradients.items():
            means[name] = 0.9 * means[name] + 0.1 * gradient
            squares[name] = 0.99 * squares[name] + 0.01 * gradient * gradient
            spread = xp.sqrt(squares[name] / (1 - 0.99**step)) + 1e-8
            model.weights[name] -= rate / (1 - 0.9**step) * means[name] / spread
        if step in (1, steps) or step % 20 == 0:
            print(f"step {step:4}   loss {float(loss):.4f}   {time.perf_counter() - start:5.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cupy", action="store_true", help="train on the GPU")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    train(importlib.import_module("cupy") if options.cupy else np, options.steps)
