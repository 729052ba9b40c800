"""Draws activations beside their derivatives."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gpuact.ops.aliases import as_activation
from gpuact.ops.op import Activation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEGEND_WIDTH, _KEY_WIDTH = 110, 8  # in characters


def plot(*ops: Activation | str, span: tuple[float, float] = (-4.0, 4.0)) -> Figure:
    """Draw the values and derivatives of `ops` for x within `span`, and return the Matplotlib figure.

    A notebook shows it as the value of a cell. In a script, call its `savefig`, or `plt.show()`.

    >>> figure = ga.plot(ga.gelu, "mish", ga.leaky_relu.bind(negative_slope=0.1))
    >>> [axes.get_title() for axes in figure.axes]
    ['value', 'derivative']
    """
    if not ops:
        raise TypeError("plot needs at least one activation: ga.plot(ga.gelu, ga.relu)")
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("ga.plot needs Matplotlib: pip install 'gpuact[plot]'") from error

    x = np.linspace(*span, 1001)
    curves = [
        (str(op), op(x), op.backward(x, np.ones_like(x))) for op in (as_activation("op", op) for op in ops)
    ]
    figure, (values, slopes) = plt.subplots(1, 2, figsize=(9, 3.7), layout="constrained")
    for label, value, slope in curves:
        values.plot(x, value, label=label)
        slopes.plot(x, slope, label=label)
    for axes, title in (values, "value"), (slopes, "derivative"):
        axes.set(title=title, xlabel="x", xlim=span)
        axes.grid(alpha=0.3)
    columns = max(1, _LEGEND_WIDTH // max(len(label) + _KEY_WIDTH for label, *_ in curves))
    figure.legend(handles=list(values.lines), loc="outside lower center", ncols=columns, frameon=False)
    if "inline" in plt.get_backend():
        plt.close(figure)  # or a notebook shows it twice: as an open figure, and as the cell's value
    return figure
