"""Run with gpuact 0.1.0 installed, to store users' formulas as that version did."""

import pickle
import sys
from pathlib import Path

SOURCE = """
import numpy as np
import gpuact as ga

SCALE, soft = 3.0, ga.softplus.bind(beta=2.0)

@ga.activation
def telu(x, *, beta=1.0, kind="tanh"):
    return x * (np.tanh if kind == "tanh" else np.sqrt)(np.exp(beta * x))

@ga.activation
def step(x, *, width):
    return np.where(x > 0, 1.0, 0.0)

@step.derivative
def through(x, *, width):
    return np.where(abs(x) < width, SCALE, 0.0)

@ga.activation
def nested(x):
    return SCALE * ga.gelu(x, approximate="tanh") + soft(x) + telu(x, beta=0.5)

ops = {
    "plain": telu,
    "bound": telu.bind(beta=2.0, kind="root"),
    "derivative": through.bind(width=2.0),
    "incomplete": through,
    "fused": ga.gated.bind(activation=telu, beta=0.5),
    "nested": nested,
}
"""

# A function is stored as bytecode, which only the same version of Python can run.
PATH = Path(__file__).with_name("formulas-0.1.0-python{}.{}.pickle".format(*sys.version_info))


def define():
    exec(SOURCE, cell := {"__name__": "__main__"})
    return cell["ops"]


if __name__ == "__main__":
    PATH.write_bytes(pickle.dumps(define(), protocol=2))
