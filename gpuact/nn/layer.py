"""An op as a PyTorch module."""

from __future__ import annotations

from typing import Any

import torch

import gpuact as ga


class Activation(torch.nn.Module):
    """A layer that applies an op, given as itself or by name.

    A keyword that names one of the op's further inputs becomes a Parameter. Any other is bound to the op.

    >>> Activation("gelu", approximate="tanh")
    Activation(gelu(approximate='tanh'))
    >>> Activation("prelu", weight=torch.full((8,), 0.25))
    Activation(prelu, weight: (8,))
    """

    def __init__(self, op: ga.Op | str, /, **given: Any) -> None:
        super().__init__()
        op = ga.get(op) if isinstance(op, str) else op
        if not isinstance(op, ga.Op):
            raise TypeError(f"{op!r} is not an op; pass one, or its name, or put @gpuact.activation on it")
        self.learned = tuple(name for name in op.inputs[1:] if name in given)
        for name in self.learned:
            self.register_parameter(name, _as_parameter(given.pop(name)))
        for name, value in given.items():
            if isinstance(value, torch.Tensor):
                raise TypeError(f"{name} is a tensor, but {op.name} can learn only {list(op.inputs[1:])}")
        self.op = op.bind(**given)
        self.passed = tuple(name for name in op.inputs if name not in self.learned)
        self.least = sum(spec.name in self.passed and not spec.is_optional for spec in op.declaration.inputs)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        if not self.least <= len(inputs) <= len(self.passed):
            raise TypeError(
                f"this layer takes ({', '.join(self.passed)}), but was given {len(inputs)} inputs"
            )
        passed = [*inputs, *[None] * (len(self.passed) - len(inputs))]
        return self.op(
            *[getattr(self, name) if name in self.learned else passed.pop(0) for name in self.op.inputs]
        )

    def extra_repr(self) -> str:
        shapes = [f"{name}: {tuple(getattr(self, name).shape)}" for name in self.learned]
        return ", ".join([repr(self.op), *shapes])


def _as_parameter(value: Any) -> torch.nn.Parameter:
    """A Parameter stays itself, so that layers can share one. Anything else is copied."""
    if isinstance(value, torch.nn.Parameter):
        return value
    tensor = torch.as_tensor(value).detach().clone()
    return torch.nn.Parameter(tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype()))
