"""The methods that every op has, each planned from the op's rule. All checks on layouts are made here."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuact.kernels.specs import BIT, FLOAT32, NATIVE_FLOATS
from gpuact.kernels.views import View
from gpuact.runtime import overlap
from gpuact.runtime.lazy import lazy
from gpuact.runtime.program import Layout, Plan
from gpuact.runtime.rule import DY, RESULT, Dtypes, Input, Kept, Rule, require_shape

_KINDS = {Dtypes.INTEGER: ("iu", "pass integers"), Dtypes.BOOLEAN: ("b", "pass booleans, where True keeps")}


class Method(abc.ABC):
    name: str
    originals: tuple[View, ...] = ()
    keeps: Sequence[Kept] = ()
    """Of a pullback: the inputs of the forward call, and what that kept."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    @lazy
    def inputs(self) -> tuple[Input, ...]:
        return self.rule.inputs

    @lazy
    def places(self) -> int:
        """How many results `out` has a place for."""
        return 1

    @lazy
    def has_options(self) -> bool:
        return any(spec.is_optional for spec in self.rule.inputs)

    def present(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Without the optional inputs that are absent."""
        return tuple(
            [x for spec, x in zip(self.inputs, values, strict=True) if x is not None or not spec.is_optional]
        )

    @lazy
    def _positional(self) -> tuple[int, int]:
        """How many inputs are given by position, and where the one that is given by keyword goes, or 0."""
        by_keyword = [k for k, spec in enumerate(self.inputs) if spec.is_keyword]
        return len(self.inputs) - len(by_keyword), by_keyword[0] if by_keyword else 0

    def arranged(self, given: tuple[Any, ...], out: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
        """The inputs and the outs of a call without keywords; None unless there are just enough of each."""
        count, gap = self._positional
        outs = () if out is None else (out,) if self.places == 1 else out
        if len(given) != count or not (out is None or (type(outs) is tuple and len(outs) == self.places)):
            return None
        return (*given[:gap], None, *given[gap:]) if gap else given, outs

    def result(self, views: Sequence[View]) -> Layout:
        """The forward result for these inputs, which it checks. They may be followed by dy."""
        inputs = views[: len(self.rule.inputs)]
        for spec, view in zip(self.rule.inputs, inputs, strict=True):
            if view is not None:
                require_dtype(spec, view.dtype, self.rule.inputs[0].name, inputs[0].dtype)
        return self.rule.result(*inputs)

    @abc.abstractmethod
    def layouts(self, views: Sequence[View]) -> list[Layout | None]:
        """Check the inputs, and describe the results."""

    @abc.abstractmethod
    def plan(self, plan: Plan, views: Sequence[View], results: list[View]) -> list[View]:
        """Fill the results, and return all that the call gives back."""


class Forward(Method):
    name = "forward"

    def layouts(self, views: Sequence[View]) -> list[Layout | None]:
        return [self.result(views)]

    def plan(self, plan: Plan, views: Sequence[View], results: list[View]) -> list[View]:
        self.rule.forward(plan, *results, *views)
        return results


class Backward(Method):
    name = "backward"

    @lazy
    def inputs(self) -> tuple[Input, ...]:
        return *self.rule.inputs, DY

    @lazy
    def places(self) -> int:
        return sum(spec.has_gradient for spec in self.rule.inputs)

    def layouts(self, views: Sequence[View]) -> list[Layout | None]:
        _require_dy(views[-1], self.result(views))
        return _gradients(self.rule, views)

    def plan(self, plan: Plan, views: Sequence[View], results: list[View]) -> list[View]:
        self.rule.backward(plan, results, *views)
        return results


class ValueAndGrad(Method):
    """Its results are the gradient, which `out` is for, and then the value."""

    name = "value_and_grad"

    def layouts(self, views: Sequence[View]) -> list[Layout | None]:
        return [Layout.like(views[0]), self.result(views)]

    def plan(self, plan: Plan, views: Sequence[View], results: list[View]) -> list[View]:
        self.rule.value_and_grad(plan, results[1], results[0], *views)
        return results


class Vjp(Forward):
    """Its results are the output and then what is kept."""

    name = "vjp"

    def plan(self, plan: Plan, views: Sequence[View], results: list[View]) -> list[View]:
        (y,), keeps = results, self.rule.keeps(plan.backend, *views)
        inputs = [plan.preserved(view) if k in keeps else view for k, view in enumerate(views)]
        kept = [
            plan.new(item) if isinstance(item, Layout) else y if item == RESULT else inputs[item]
            for item in keeps
        ]
        self.rule.forward_keeping(plan, y, kept, *inputs)
        return [y, *kept]


class Pullback(Backward):
    """The way back from a `Vjp` on inputs like `originals`. It takes what was kept, then dy."""

    name = "pullback"

    def __init__(self, rule: Rule, originals: tuple[View, ...], keeps: Sequence[Kept]) -> None:
        self.rule, self.originals, self.keeps = rule, originals, keeps

    @lazy
    def inputs(self) -> tuple[Input, ...]:
        names = {k: spec.name for k, spec in enumerate(self.rule.inputs)}
        kept = [names.get(k if isinstance(k, int) else RESULT, "the output") for k in self.keeps]
        return *(Input(name, is_optional=True) for name in kept), DY

    @lazy
    def _result(self) -> Layout:
        return self.rule.result(*self.originals)

    @lazy
    def _kept(self) -> list[Layout]:
        known = {k: view and Layout.like(view) for k, view in enumerate(self.originals)}
        return [k if isinstance(k, Layout) else known.get(k, self._result) for k in self.keeps]

    def result(self, views: Sequence[View]) -> Layout:
        return self._result

    def layouts(self, views: Sequence[View]) -> list[Layout | None]:
        for spec, view, layout in zip(self.inputs, views, self._kept, strict=False):
            if layout and Layout.like(view)[:2] != layout.stored[:2]:
                raise ValueError(
                    f"{spec.name} had shape {layout.stored.shape} and dtype {layout.stored.dtype}, but now "
                    f"has {view.shape} and {view.dtype}; leave it unchanged until the pullback has run"
                )
            if layout and layout.dtype is BIT and not view.is_in_c_order:
                raise ValueError("a pullback's mask is no longer contiguous")
        _require_dy(views[-1], self._result)
        return _gradients(self.rule, self.originals)

    def plan(self, plan: Plan, views: Sequence[View], results: list[View]) -> list[View]:
        pairs = zip(self._kept, views, strict=False)
        kept = [layout.at(view.slot) if layout and layout.dtype is BIT else view for layout, view in pairs]
        self.rule.pullback(plan, results, *kept, views[-1])
        return results


METHODS = {method.name: method for method in (Forward, Backward, Vjp, ValueAndGrad)}


def _gradients(rule: Rule, views: Sequence[View]) -> list[Layout | None]:
    return [
        view and Layout.like(view)
        for spec, view in zip(rule.inputs, views, strict=False)
        if spec.has_gradient
    ]


def _require_dy(dy: View, result: Layout) -> None:
    require_dtype(DY, dy.dtype, "the output", result.dtype)
    require_shape("dy", dy, "the output", result.shape)


def require_dtype(spec: Input, dtype: np.dtype, other: str, other_dtype: np.dtype) -> None:
    if spec.dtypes in _KINDS:
        kinds, advice = _KINDS[spec.dtypes]
        if dtype.kind not in kinds:
            raise TypeError(f"{spec.name} has dtype {dtype}; {advice}")
    elif dtype.type not in NATIVE_FLOATS:
        raise TypeError(
            f"{spec.name} has dtype {dtype}; use float16, bfloat16, float32 or float64, "
            "for example with .astype(np.float32)"
        )
    elif dtype.type is not other_dtype.type:
        may_widen = spec.dtypes is Dtypes.SAME_OR_FLOAT32 and other_dtype.itemsize == 2
        if not (may_widen and dtype.type is FLOAT32.type):
            raise TypeError(
                f"{spec.name} has dtype {dtype} but {other} has {other_dtype}; convert one with .astype()"
            )


def require_place(name: str, out: View, layout: Layout | None) -> None:
    """Refuse an `out` that cannot hold that result."""
    if layout is None:
        raise ValueError(f"{name} is for the gradient of an input that is None; pass None there too")
    require_dtype(Input(name), out.dtype, "the result", layout.dtype)
    require_shape(name, out, "the result", layout.shape)
    if overlap.overlaps_itself(out):
        raise ValueError(f"{name} overlaps itself, as a broadcast view does; pass a copy of it")
