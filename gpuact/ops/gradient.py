"""An op's derivative as an op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gpuact.kernels.graph.values import Builder, Value, subgraph
from gpuact.kernels.math.gradients import Formula
from gpuact.ops import parameters
from gpuact.ops.compiling import compiler
from gpuact.ops.declaration import Params, Public
from gpuact.ops.elementwise import Arrangement, ElementwiseDeclaration, Traits
from gpuact.ops.names import get
from gpuact.ops.op import Activation, Op

_partial = functools.lru_cache(maxsize=256)(Formula.partial)


def grad(op: Op | str, wrt: int = 0) -> Any:
    """The derivative of an elementwise op, as an op like any other, with the same parameters.

    For several inputs it is the partial derivative by input `wrt`, element by element and unsummed.

    >>> ga.grad(ga.grad(ga.cube))([2.0])
    array([12.])
    """
    if adapter := compiler():
        return adapter.make("gpuact:grad", op, wrt)
    op = get(op) if isinstance(op, str) else op
    base = getattr(op, "declaration", None)
    if not isinstance(base, ElementwiseDeclaration) or base.operands != len(base.inputs):
        raise TypeError(
            f"{op!r} is not an elementwise op; pass one, or put @gpuact.activation on your function"
        )
    if not 0 <= (wrt := parameters.integer("wrt", wrt)) < base.operands:
        raise ValueError(
            f"wrt is {wrt}, but the inputs of {op.name} are {', '.join(op.inputs)}; count them from 0"
        )
    return (Activation if isinstance(op, Activation) else Op)(Gradient(op, wrt)).bind(**op.params)


class Gradient(ElementwiseDeclaration):
    def __init__(self, op: Op, wrt: int) -> None:
        self.op, self.wrt, self.base = op, wrt, op.declaration
        name = f"grad({op.name}{f', wrt={wrt}' * bool(wrt)})"
        doc = f"The derivative of {op.name} by {op.inputs[wrt]}."
        super().__init__(name, doc, self.base.inputs, self.base.parameters)
        self.is_volatile = self.base.is_volatile

    base: Any

    @property
    def identity(self) -> object:
        return self.base.identity, self.wrt

    def checked(self, params: Params, changes: Params) -> dict[str, Any]:
        return self.base.checked(params, changes)

    def traits(self, params: Params) -> Traits:
        return Traits(may_flush=self.base.traits(params).may_flush)

    def arrangement(self, params: Params) -> Arrangement:
        return self.base.arrangement(params)

    def trace(self, values: Sequence[Value], params: Params) -> Value:
        builder, outer = Builder(numbers=values[0].builder.numbers), list[Value]()

        def inner(value: Any) -> Any:
            """An outer formula's array becomes a further input, and its number is worked out again."""
            if isinstance(value, Op):
                return value.bind(**{name: inner(item) for name, item in value.params.items()})
            if not isinstance(value, Value):
                return value
            outer.append(value)
            if parameters.is_array(value):
                return builder.input(len(values) + len(outer) - 1)
            return builder.inline(value.builder.graph(value))[0]

        inputs = [builder.input(k) for k in range(len(values))]
        graph = builder.graph(self.base.trace(inputs, {name: inner(item) for name, item in params.items()}))
        guarded = bool(outer) or self.base.traits(params).guarded
        partial = _partial(Formula(graph, len(values) + len(outer), guarded, may_flush=False), self.wrt)
        return subgraph(*values, *outer, detail=partial)

    def stored(self, name: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return Public("gpuact:grad"), (self.op, self.wrt)
