"""Expressions in one variable, multiplied out, so that two spellings of a formula compare equal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

from gpuact.nn.tracing import Unproven

# Each factor with its power. A factor is the variable, or a function with its argument.
Product = frozenset[tuple[Hashable, int]]

# Models spell √(2/π) to ten digits.
_DIGITS = 10
_HIGHEST_POWER = 4


class Expression:
    """A sum of products, each with a coefficient."""

    def __init__(self, terms: Iterable[tuple[Product, float]]) -> None:
        self.terms: dict[Product, float] = {}
        for product, coefficient in terms:
            self.terms[product] = self.terms.get(product, 0.0) + coefficient

    def through(self, function: Hashable) -> Expression:
        return _factor((function, self))

    def outermost(self) -> Any:
        """The function f, if this is f(X)."""
        factors: list[Any] = [factor for product in self.terms for factor, _ in product if factor != "x"]
        return next((function for function, _ in factors if self == X.through(function)), None)

    def __add__(self, other: Any) -> Expression:
        return Expression([*self.terms.items(), *_expression(other).terms.items()])

    def __mul__(self, other: Any) -> Expression:
        return Expression(
            (frozenset((Counter(dict(p)) + Counter(dict(q))).items()), a * b)
            for p, a in self.terms.items()
            for q, b in _expression(other).terms.items()
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Expression:
        return self * -1

    def __sub__(self, other: Any) -> Expression:
        return self + -_expression(other)

    def __rsub__(self, other: Any) -> Expression:
        return -self + other

    def __truediv__(self, other: Any) -> Expression:
        return self * (other.through("reciprocal") if isinstance(other, Expression) else 1 / other)

    def __pow__(self, power: Any) -> Expression:
        if power not in range(1, _HIGHEST_POWER + 1):
            return self.through(("power", power))
        return self if power == 1 else self * self ** (power - 1)

    def _rounded(self) -> frozenset[tuple[Product, str]]:
        return frozenset((product, f"{value:.{_DIGITS}g}") for product, value in self.terms.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self._rounded() == other._rounded()

    def __hash__(self) -> int:
        return hash(self._rounded())


def _factor(factor: Hashable) -> Expression:
    return Expression([(frozenset({(factor, 1)}), 1.0)])


def _expression(value: Any) -> Expression:
    if isinstance(value, Expression):
        return value
    if not isinstance(value, int | float):
        raise Unproven(f"it computes with a {type(value).__name__}")
    return Expression([(frozenset(), value)])


X = _factor("x")
