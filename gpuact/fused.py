"""Ops that apply an activation and its neighbours in one pass over memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

from gpuact.backend import Array
from gpuact.call import Call, Like, along, require_axis, require_shape
from gpuact.custom import CustomActivation
from gpuact.elementwise import Activation
from gpuact.engine import Task
from gpuact.kernels.math import activations as formulas
from gpuact.kernels.math import forms
from gpuact.kernels.spec import Recipe
from gpuact.op import REQUIRED, Op, UnaryOp
from gpuact.pullback import Pullback


class FusedOp(Op):
    """An op with an `activation`, whose own parameters it takes too."""

    def named(self, name: str, doc: str, activation: Activation) -> Self:
        """This op with its activation filled in."""
        return type(self)(name, doc, self._defaults | {"activation": activation})

    def _checked(self, params: dict[str, Any]) -> dict[str, Any]:
        passed_on = {name: value for name, value in params.items() if name not in self._params}
        checked = super()._checked({name: value for name, value in params.items() if name in self._params})
        if passed_on and checked["activation"] is REQUIRED:
            raise TypeError(
                f"{self.name} has no parameter {next(iter(passed_on))!r}, and no activation to take it"
            )
        return checked | {"activation": checked["activation"].bind(**passed_on)} if passed_on else checked

    def _checked_value(self, name: str, value: Any) -> Any:
        if name != "activation":
            return super()._checked_value(name, value)
        from gpuact import names  # which imports the ops that are built from this class

        return names.as_activation(value)

    def _dispatch(self, method: str, values: tuple[Any, ...], out: Any) -> Any:
        if type(activation := self._params["activation"]) is CustomActivation:
            return self.bind(activation=activation._snapshot())._dispatch(method, values, out)
        return Op._dispatch(self, method, values, out)

    @property
    def _activation(self) -> Activation:
        return self._params["activation"]


class BiasAct(FusedOp):
    inputs = ("x", "bias")

    def __call__(self, x: Array, bias: Array, *, out: Array | None = None, **params: Any) -> Array:
        return self.bind(**params)._dispatch("__call__", (x, bias), out)

    def backward(
        self, x: Array, bias: Array, dy: Array, *, out: Any = None, **params: Any
    ) -> tuple[Array, Array]:
        """dx and dbias."""
        return self.bind(**params)._dispatch("backward", (x, bias, dy), out)

    def vjp(
        self, x: Array, bias: Array, *, out: Array | None = None, **params: Any
    ) -> tuple[Array, Pullback]:
        """The output, and a function from dy to dx and dbias."""
        return self.bind(**params)._dispatch("vjp", (x, bias), out)

    def _index(self, x: Array, bias: Array) -> tuple[Any, ...]:
        return along("bias", bias, x, self._params["axis"])

    def _result(self, x: Array, bias: Array) -> Like:
        self._index(x, bias)
        return x

    def _compute(self, call: Call, y: Array, x: Array, bias: Array) -> None:
        call.run(self._activation._tasks[forms.biased], [x, bias[self._index(x, bias)]], [y])

    def _compute_gradients(
        self, call: Call, gradients: Sequence[Array], x: Array, bias: Array, dy: Array
    ) -> None:
        (dx, dbias), index = gradients, self._index(x, bias)
        call.run(self._activation._tasks[forms.biased_backward], [x, bias[index], dy], [dx, dbias[index]])

    def _compute_and_keep(
        self, call: Call, y: Array, x: Array, bias: Array
    ) -> tuple[Sequence[Array], Callable[..., None]]:
        if not self._activation._masks:
            return super()._compute_and_keep(call, y, x, bias)
        index = self._index(x, bias)
        masks, from_masks = self._activation._compute_and_mask(call, forms.biased_masks, [x, bias[index]], y)
        return masks, lambda call, gradients, *rest: from_masks(
            call, [gradients[0], gradients[1][index]], *rest
        )


class Gated(FusedOp):
    inputs = ("gate", "up")

    def __call__(self, gate: Array, up: Array, *, out: Array | None = None, **params: Any) -> Array:
        return self.bind(**params)._dispatch("__call__", (gate, up), out)

    def backward(
        self, gate: Array, up: Array, dy: Array, *, out: Any = None, **params: Any
    ) -> tuple[Array, Array]:
        """dgate and dup."""
        return self.bind(**params)._dispatch("backward", (gate, up, dy), out)

    def vjp(
        self, gate: Array, up: Array, *, out: Array | None = None, **params: Any
    ) -> tuple[Array, Pullback]:
        """The output, and a function from dy to dgate and dup."""
        return self.bind(**params)._dispatch("vjp", (gate, up), out)

    def _result(self, gate: Array, up: Array) -> Like:
        require_shape("up", up, "gate", gate.shape)
        return gate

    def _compute(self, call: Call, y: Array, gate: Array, up: Array) -> None:
        call.run(self._activation._tasks[forms.gated], [gate, up], [y])

    def _compute_gradients(self, call: Call, gradients: Sequence[Array], *inputs_and_dy: Array) -> None:
        call.run(self._activation._tasks[forms.gated_backward], inputs_and_dy, gradients)


class Glu(UnaryOp):
    _FORWARD, _BACKWARD = (
        Task(Recipe(form, formulas.sigmoid, may_flush=True)) for form in (forms.gated, forms.gated_backward)
    )

    def _gate_and_up(self, x: Array) -> list[Array]:
        axis = require_axis(self._params["axis"], x)
        half, odd = divmod(x.shape[axis], 2)
        if odd:
            raise ValueError(
                f"x has shape {x.shape}; axis {axis} must have an even length, to be split in halves"
            )
        return [x[(slice(None),) * axis + (part,)] for part in (slice(half, None), slice(half))]

    def _result(self, x: Array) -> Like:
        return self._gate_and_up(x)[0]

    def _compute(self, call: Call, y: Array, x: Array) -> None:
        call.run(self._FORWARD, self._gate_and_up(x), [y])

    def _compute_gradients(self, call: Call, gradients: Sequence[Array], x: Array, dy: Array) -> None:
        call.run(self._BACKWARD, [*self._gate_and_up(x), dy], self._gate_and_up(*gradients))


class PRelu(Op):
    inputs = ("x", "weight")

    _FORWARD, _BACKWARD = Task(Recipe(forms.prelu)), Task(Recipe(forms.prelu_backward))

    def __call__(self, x: Array, weight: Array, *, out: Array | None = None, **params: Any) -> Array:
        return self.bind(**params)._dispatch("__call__", (x, weight), out)

    def backward(
        self, x: Array, weight: Array, dy: Array, *, out: Any = None, **params: Any
    ) -> tuple[Array, Array]:
        """dx and dweight."""
        return self.bind(**params)._dispatch("backward", (x, weight, dy), out)

    def vjp(
        self, x: Array, weight: Array, *, out: Array | None = None, **params: Any
    ) -> tuple[Array, Pullback]:
        """The output, and a function from dy to dx and dweight."""
        return self.bind(**params)._dispatch("vjp", (x, weight), out)

    def _laid_over(self, x: Array, weight: Array) -> Array:
        """A view of `weight` that broadcasts to x."""
        if x.ndim or self._params["axis"] != -1:
            require_axis(self._params["axis"], x)
        if weight.shape == x.shape:
            return weight
        if weight.size == 1:
            return weight.reshape((1,) * x.ndim)
        return weight[along("weight", weight, x, self._params["axis"])]

    def _result(self, x: Array, weight: Array) -> Like:
        self._laid_over(x, weight)
        return x

    def _compute(self, call: Call, y: Array, x: Array, weight: Array) -> None:
        call.run(self._FORWARD, [x, self._laid_over(x, weight)], [y])

    def _compute_gradients(
        self, call: Call, gradients: Sequence[Array], x: Array, weight: Array, dy: Array
    ) -> None:
        dx, dweight = gradients
        call.run(self._BACKWARD, [x, self._laid_over(x, weight), dy], [dx, self._laid_over(x, dweight)])
