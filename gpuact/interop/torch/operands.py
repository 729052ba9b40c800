"""An elementwise rule's arrangement, in torch's own ops: from inputs to operands that broadcast, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpuact.interop.torch.layouts import torch_dtype
from gpuact.kernels.views import View
from gpuact.ops.elementwise import Elementwise, Halves


def operands_of(rule: Elementwise, views: Sequence[View], inputs: Sequence[Any]) -> list[Any]:
    """`views` describe the inputs. Any further leading axes of an input stay in front of the result's."""
    shape, arranged = rule.operands(*views)
    if isinstance(halves := rule.arrangement, Halves):
        axis, (x,) = halves.axis % len(shape) - len(shape), inputs
        first, second = x.narrow(axis, 0, shape[axis]), x.narrow(axis, shape[axis], shape[axis])
        return [first, second] if halves.gate == "first" else [second, first]
    return [
        None if x is None else x.reshape((*x.shape[: x.ndim - view.ndim], *operand.over(len(shape)).shape))
        for x, view, operand in zip(inputs, views, arranged, strict=True)
    ]


def gradients_of(
    rule: Elementwise, views: Sequence[View], terms: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """A gradient for each input, from a term of the result's shape for each operand."""
    if isinstance(halves := rule.arrangement, Halves):
        return [torch.cat(list(terms if halves.gate == "first" else terms[::-1]), halves.axis)]
    return [
        None if term is None else _summed(term, operand, view)
        for term, view, operand in zip(terms, views, rule.operands(*views)[1], strict=True)
    ]


def _summed(term: Tensor, operand: View, view: View) -> Tensor:
    if term.ndim != operand.ndim or term.shape != operand.shape:
        term = widened(term).sum_to_size(operand.shape)
    return term.reshape(view.shape).to(torch_dtype(view.dtype))


def widened(x: Tensor) -> Tensor:
    """In the type of the computation."""
    return x.float() if x.itemsize == 2 else x
