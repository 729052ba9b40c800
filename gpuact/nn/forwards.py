"""What a patched module runs. Whenever its proof does not cover a call, it computes as it did before."""

from __future__ import annotations

import functools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.modules import module as every_module

import gpuact as ga
from gpuact.nn.tracing import Program, Step

_HALF = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALF, torch.float32, torch.float64)


def is_ordinary(x: Any) -> bool:
    """Whether x is a dense floating-point tensor, of no subclass, on a device that gpuact serves."""
    # Export runs the model on stand-ins of its own classes.
    is_stand_in = torch.compiler.is_exporting() and isinstance(x, torch.Tensor)
    return (
        (type(x) in (torch.Tensor, torch.nn.Parameter) or is_stand_in)
        and x.dtype in _FLOATS
        and (x.is_cpu or x.is_cuda)
        and x.layout == torch.strided
        and not x.is_nested
    )


def runs_only_its_forward(module: torch.nn.Module) -> bool:
    """Whether calling `module` does what its class's forward does, and no more."""
    return (
        not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and not (every_module._global_forward_hooks or every_module._global_forward_pre_hooks)
        and not (every_module._global_backward_hooks or every_module._global_backward_pre_hooks)
        and type(module).__call__ is torch.nn.Module.__call__
        and not has_foreign_forward(module)
    )


class Attribute:
    """The assumption that an attribute keeps its value."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self.owner, self.name, self.value = owner, name, value

    def holds(self) -> bool:
        now = getattr(self.owner, self.name, None)
        if isinstance(self.value, (int, float, str)):
            return isinstance(now, (int, float, str)) and now == self.value
        if isinstance(self.value, functools.partial):  # torch.compile takes no two of these for the same
            return isinstance(now, functools.partial) and _parts(now) == _parts(self.value)
        return now is self.value


def _parts(partial: functools.partial[Any]) -> tuple[Any, ...]:
    return partial.func, partial.args, partial.keywords


class Skipped:
    """The assumption that nothing notices if a module is not called."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module

    def holds(self) -> bool:
        return runs_only_its_forward(self.module)


class Activator:
    """An op in the place of torch's functions, some of which CUDA's autocast may widen to float32."""

    def __init__(self, op: Any, widens: bool) -> None:
        self.op, self.widens = op, widens

    def is_widened(self, x: torch.Tensor) -> bool:
        return self.widens and x.is_cuda and x.dtype in _HALF and torch.is_autocast_enabled("cuda")


class Activate(Step):
    """The step op(x). `stock` is the steps that it stands for, the last of which gives its index."""

    def __init__(self, activator: Activator, inputs: Sequence[Step], stock: Sequence[Step]) -> None:
        needed = [operand for step in stock for operand in step.operands() if operand not in stock]
        super().__init__(stock[-1].index, activator.op, (*inputs, *needed), {})
        self.activator, self.stock = activator, Program(stock)
        self.inputs = tuple(step.index for step in inputs)

    def run(self, values: dict[int, Any]) -> Any:
        tensors = [values[index] for index in self.inputs]
        if all(is_ordinary(tensor) for tensor in tensors) and self.suits(*tensors):
            return self.apply(*tensors)
        return self.stock(dict(values))

    def suits(self, *tensors: torch.Tensor) -> bool:
        return True

    def apply(self, *tensors: torch.Tensor) -> torch.Tensor:
        (x,) = tensors
        return self.function(x.float() if self.activator.is_widened(x) else x)


class Gate(Activate):
    """The step op(gate)·up."""

    def __init__(self, activator: Activator, inputs: Sequence[Step], stock: Sequence[Step]) -> None:
        super().__init__(activator, inputs, stock)
        self.function = ga.gated.bind(activation=activator.op)

    def suits(self, *tensors: torch.Tensor) -> bool:
        gate, up = tensors[:2]
        return (
            gate.shape == up.shape
            and gate.dtype == up.dtype
            and gate.device == up.device
            and not self.activator.is_widened(gate)
            # With a frozen gate, torch keeps one tensor for backward where gpuact keeps two.
            and (gate.requires_grad or not up.requires_grad)
        )

    def apply(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.function(*tensors)


class PackedGate(Gate):
    """The same, where gate and up are the two ends of a third input, whose gradient then needs no joining."""

    def __init__(
        self, activator: Activator, inputs: Sequence[Step], stock: Sequence[Step], axis: int, gate: str
    ) -> None:
        super().__init__(activator, inputs, stock)
        self.axis, self.function = axis, ga.glu.bind(activation=activator.op, axis=axis, gate=gate)

    def suits(self, *tensors: torch.Tensor) -> bool:
        gate, up, packed = tensors
        return super().suits(gate, up) and 2 * gate.shape[self.axis] == packed.shape[self.axis]

    def apply(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.function(tensors[2])


class Forward:
    """A module's forward, with some steps replaced. `names` are its parameters that have no default."""

    def __init__(
        self, names: Sequence[str], steps: Sequence[Step], assumptions: Sequence[Attribute | Skipped]
    ) -> None:
        self.names, self.program, self.assumptions = tuple(names), Program(steps), tuple(assumptions)
        self.description = ", ".join(repr(step.function) for step in steps if isinstance(step, Activate))


def _run(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    forward = getattr(module, "_gpuact_forward", None)
    if forward is not None and all(assumption.holds() for assumption in forward.assumptions):
        inputs = [*args, *[kwargs[name] for name in forward.names[len(args) :] if name in kwargs]]
        if len(inputs) == len(args) + len(kwargs) == len(forward.names):
            return forward.program(dict(enumerate([module, *inputs])))
    return type(module).forward(module, *args, **kwargs)


def _replicate(module: torch.nn.Module) -> torch.nn.Module:
    """DataParallel copies a module's attributes, which would leave each replica calling the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    install(replica, module._gpuact_forward)
    return replica


def _is_ours(forward: Any) -> bool:
    return isinstance(forward, functools.partial) and forward.func is _run


def has_foreign_forward(module: torch.nn.Module) -> bool:
    return "forward" in module.__dict__ and not _is_ours(module.__dict__["forward"])


def install(module: torch.nn.Module, forward: Forward) -> None:
    # A partial is copied and pickled along with its module, and torch.compile sees through it.
    module.forward = functools.partial(_run, module)
    module.forward.__wrapped__ = types.MethodType(type(module).forward, module)
    module._replicate_for_data_parallel = functools.partial(_replicate, module)
    module._gpuact_forward = forward


def is_installed(module: torch.nn.Module) -> bool:
    return "_gpuact_forward" in vars(module)


def uninstall(module: torch.nn.Module) -> None:
    del module._gpuact_forward, module._replicate_for_data_parallel
    # Another library may have wrapped ours since. That stays, and now reaches the class's forward.
    if _is_ours(module.forward):
        del module.forward
