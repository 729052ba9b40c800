"""Finding an activation, or the gate of an MLP, in a module's forward."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import gpuact as ga
from gpuact.nn import vocabulary
from gpuact.nn.algebra import Expression, X
from gpuact.nn.forwards import Activate, Attribute, Forward, Gate, PackedGate, Skipped
from gpuact.nn.proof import Proof
from gpuact.nn.tracing import Step, Unproven, call, required_parameters, returned, trace, unpack

_SPLITS = (torch.chunk, torch.split, torch.tensor_split)
_MATMULS = (F.linear, torch.matmul, operator.matmul)
_PRODUCTS = (operator.mul, torch.mul, torch.multiply)
_READS = (getattr, operator.getitem, operator.floordiv)


def rewritten(module: torch.nn.Module) -> Forward | None:
    """A forward that uses gpuact, or None if `module` resembles nothing that gpuact has."""
    return _Search(module).rewritten()


class _End(NamedTuple):
    """The first or the second of two parts of a tensor. Whether they are halves shows when it runs."""

    whole: Step
    axis: int
    which: str


class _Search:
    """The traced forward of one module. Its inputs are the module and then the required arguments."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.forward = inspect.getattr_static(type(module), "forward")
        self.names = required_parameters(self.forward)[1:]
        self.trace = trace(self.forward, 1 + len(self.names))
        self.module, self.known = module, {self.trace.inputs[0]: module}
        # The projections and ends that each step's value comes from, looking no further back than those.
        self.sources: dict[Step, set[Step]] = {step: set() for step in self.trace.inputs}
        for step in self.trace.steps:
            inherited = {source for operand in step.operands() for source in self.sources[operand]}
            self.sources[step] = {step} if self._is_projection(step) or _end(step) else inherited

    def rewritten(self) -> Forward | None:
        if products := [step for step in self.trace.steps if self._is_gate_like(step)]:
            return self._with_gates(products)
        if len(self.names) == 1 and not any(self.module.children()):
            return self._as_activation()
        return None

    def _forward(self, steps: list[Step], assumptions: list[Attribute | Skipped]) -> Forward:
        same_code = Attribute(type(self.module), "forward", self.forward)
        return Forward(self.names, steps, [same_code, *assumptions])

    def _as_activation(self) -> Forward:
        x, (*steps, result) = self.trace.inputs[1], self.trace.steps
        proof = Proof(self.known | {x: X})
        proof.follow(steps)
        activator = proof.activator(self.trace.result)
        if activator.op in vocabulary.KEEP_THEIR_OUTPUT:
            raise Unproven("torch's keeps less memory for backward")
        return self._forward([Activate(activator, [x], [*steps, result])], proof.assumptions)

    def _is_gate_like(self, step: Step) -> bool:
        """Whether `step` multiplies two values that come from different projections or ends."""
        function, args, kwargs = _callee(step)
        if function not in _PRODUCTS or len(args) != 2 or kwargs:
            return False
        left, right = (self.sources[arg] if isinstance(arg, Step) else set() for arg in args)
        return bool(left and right) and left != right

    def _with_gates(self, products: list[Step]) -> Forward:
        steps, assumptions = self.trace.steps, []
        for product in products:
            gate, replaced, proof = self._gate(product)
            steps = [gate if step is product else step for step in steps if step not in replaced[:-1]]
            assumptions += proof.assumptions
        return self._forward(steps, assumptions)

    def _gate(self, product: Step) -> tuple[Gate, list[Step], Proof]:
        """The fused step for `product`, the steps that it replaces, and the proof."""
        activated, up = sorted(_callee(product)[1], key=self._is_source)
        if not self._is_source(up) or self._is_source(activated):
            raise Unproven("its product is not of an activation and a plain projection")
        proof = Proof(self.known, self._is_source)
        activator, gate = proof.activator(activated), proof.input
        if gate is None or not isinstance(activator.op, ga.Activation):
            raise Unproven("its gate is not elementwise")
        inner = [s for s in self.trace.steps if s is not gate and _holds_expression(proof.values.get(s))]
        # In `a.mul(b)`, looking the method up is a step too.
        method = [s for s in product.args[:1] if isinstance(s, Step) and s.function is getattr]
        replaced = [*inner, *method, product]
        self._require_private(replaced, up)
        users = self.trace.users(product)
        if not all(user.function is returned or self._is_projection(user) for user in users):
            raise Unproven("its product does not go straight to a projection")
        first, second = _end(gate), _end(up)
        if first and second and first[:2] == second[:2] and first.which != second.which:
            packed = PackedGate(activator, [gate, up, first.whole], replaced, first.axis, first.which)
            return packed, replaced, proof
        return Gate(activator, [gate, up], replaced), replaced, proof

    def _require_private(self, replaced: list[Step], up: Step) -> None:
        """The activation will run at the product: nothing else may need it, or change its input meanwhile."""
        if any(user not in replaced for step in replaced[:-1] for user in self.trace.users(step)):
            raise Unproven("its activation's result is used again")
        for step in self.trace.steps:
            is_between = replaced[0].index < step.index < replaced[-1].index and step not in replaced
            if is_between and step is not up and step.function not in _READS:
                raise Unproven("it does other work between its activation and its product")

    def _is_source(self, step: Step) -> bool:
        return step in self.sources[step]

    def _is_projection(self, step: Step) -> bool:
        """Whether `step` is a matmul, or calls a module that holds a matrix. Either is run as it stands."""
        if step.function is call:
            with contextlib.suppress(Unproven):
                if isinstance(layer := Proof(self.known).value(step.args[0]), torch.nn.Module):
                    return any(tensor.ndim > 1 for tensor in (*layer.parameters(), *layer.buffers()))
        return _callee(step)[0] in _MATMULS


def _callee(step: Step) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function that `step` calls, and its arguments. A method counts as torch's function of that name."""
    if step.function is not call:
        return step.function, step.args, step.kwargs
    function, args = step.args[0], step.args[1:]
    if isinstance(function, Step) and function.function is getattr:
        owner, name = function.args
        return vars(torch).get(name), (owner, *args), step.kwargs
    return function, args, step.kwargs


def _end(step: Step) -> _End | None:
    if step.function is not operator.getitem or not isinstance(step.args[0], Step):
        return None
    parts, key = step.args
    if type(key) is tuple and len(key) == 2 and key[0] is ... and type(key[1]) is slice:
        given = key[1].start is not None, key[1].stop is not None, key[1].step is not None
        which = {(False, True, False): "first", (True, False, False): "second"}.get(given)
        return _End(parts, -1, which) if which else None
    function, args, kwargs = _callee(parts.args[0] if parts.function is unpack else parts)
    if function not in _SPLITS or not args or key not in (0, 1):
        return None
    axis = args[2] if len(args) > 2 else kwargs.get("dim", 0)
    return _End(args[0], axis, ("first", "second")[key]) if type(axis) is int else None


def _holds_expression(value: Any) -> bool:
    """Whether `value` is an expression, or a method of one."""
    parts = value.args if isinstance(value, functools.partial) else [value]
    return any(isinstance(part, Expression) for part in parts)
