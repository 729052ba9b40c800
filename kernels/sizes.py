"""Integers that record what is done with them, so that a plan made for some sizes can serve others.

A `Size` has an example value, which decides every branch, and a polynomial that says how it was reached. Each
branch leaves a condition in the `Trace`. `int` fixes the value. A size has no hash, so no cache can keep it.
"""

from __future__ import annotations

import collections
import math
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

Terms = tuple[tuple[tuple[str, ...], int], ...]
"""A polynomial without its constant: products of atoms, each with its coefficient."""

Range = tuple[int, int]

_ANY: Range = -(2**128), 2**128


class _Atom(NamedTuple):
    """An input, or an expression that is no polynomial."""

    value: int
    range: Range
    template: str = ""
    operands: tuple[Any, ...] = ()


class Trace:
    """The conditions under which a computation goes the way that it went."""

    def __init__(self) -> None:
        self.atoms: dict[str, _Atom] = {}
        self.conditions: dict[Terms, Range] = {}
        self._derived: dict[Any, Size] = {}

    def input(self, name: str, value: int) -> Any:
        return self._add(name, _Atom(value, _ANY))

    def derived(self, template: str, operands: tuple[Any, ...], value: int, known: Range) -> Size:
        key = template, *[(x.terms, x.constant) if type(x) is Size else x for x in operands]
        if key not in self._derived:
            self._derived[key] = self._add(f"t{len(self.atoms)}", _Atom(value, known, template, operands))
        return self._derived[key]

    def _add(self, name: str, atom: _Atom) -> Size:
        self.atoms[name] = atom
        return Size(self, (((name,), 1),), 0, atom.value)

    def polynomial(self, terms: Iterable[tuple[tuple[str, ...], int]]) -> Any:
        """Their sum, which is an `int` if the atoms cancel."""
        summed: dict[tuple[str, ...], int] = collections.defaultdict(int)
        for product, coefficient in terms:
            summed[product] += coefficient
        constant, varying = summed.pop((), 0), tuple(sorted(term for term in summed.items() if term[1]))
        value = sum([c * math.prod([self.atoms[name].value for name in product]) for product, c in varying])
        return Size(self, varying, constant, value + constant) if varying else constant

    def range_of(self, x: Any) -> Range:
        """As far as the conditions tell."""
        if type(x) is not Size:
            return x, x
        low = high = x.constant
        for product, coefficient in x.terms:
            ends = [coefficient]
            for name in product:
                own = self.conditions.get((((name,), 1),), _ANY)
                least, most = _common(own, self.atoms[name].range)
                ends = [min(ends) * least, min(ends) * most, max(ends) * least, max(ends) * most]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def require_not_negative(self, x: Size) -> None:
        if self.range_of(x)[0] >= 0:
            return
        scale = math.gcd(*[coefficient for _, coefficient in x.terms]) * (1 if x.terms[0][1] > 0 else -1)
        terms, limit = tuple([(product, c // scale) for product, c in x.terms]), x.constant // abs(scale)
        wanted = (-limit, _ANY[1]) if scale > 0 else (_ANY[0], limit)
        self.conditions[terms] = _common(wanted, self.conditions.get(terms, _ANY))


def _common(a: Range, b: Range) -> Range:
    return max(a[0], b[0]), min(a[1], b[1])


def _terms(x: Any) -> Terms:
    return (*x.terms, ((), x.constant)) if type(x) is Size else (((), x),)


class Size:
    """To mypy and to the planners, it is an `int`."""

    __slots__ = ("constant", "terms", "trace", "value")

    def __init__(self, trace: Trace, terms: Terms, constant: int, value: int) -> None:
        self.trace, self.terms, self.constant, self.value = trace, terms, constant, value

    def __repr__(self) -> str:
        return repr(self.value)

    # Arithmetic

    def __add__(self, other: Any) -> Any:
        if type(other) is not Size:
            return Size(self.trace, self.terms, self.constant + other, self.value + other)
        return self.trace.polynomial(_terms(self) + _terms(other))

    def __mul__(self, other: Any) -> Any:
        if type(other) is not Size:
            terms = tuple([(product, c * other) for product, c in self.terms])
            return Size(self.trace, terms, self.constant * other, self.value * other) if other else 0
        pairs = [(tuple(sorted(p + q)), a * b) for p, a in _terms(self) for q, b in _terms(other)]
        return self.trace.polynomial(pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __floordiv__(self, divisor: Any) -> Any:
        if type(divisor) is Size:
            return divisor.__rfloordiv__(self)
        whole = [(product, c // divisor) for product, c in _terms(self) if c % divisor == 0]
        if type(rest := self - self.trace.polynomial(whole) * divisor) is not Size:
            return self.trace.polynomial(whole) + rest // divisor
        return self.trace.polynomial(whole) + _quotient(self.trace, rest, divisor)

    def __rfloordiv__(self, dividend: Any) -> Any:
        return _quotient(self.trace, dividend, self)

    def __mod__(self, divisor: int) -> Any:
        rest = self.trace.polynomial([(product, c % divisor) for product, c in _terms(self)])
        if type(rest) is not Size:
            return rest
        return self.trace.derived("{} % {}", (rest, divisor), rest.value % divisor, (0, divisor - 1))

    # Decisions

    def __lt__(self, other: Any) -> bool:
        if type(gap := self - other) is not Size:
            return gap < 0
        self.trace.require_not_negative(-1 - gap if gap.value < 0 else gap)
        return gap.value < 0

    def __gt__(self, other: Any) -> bool:
        return -self < -other

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, (Size, numbers.Integral)) and not (self < other or self > other)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.trace.require_not_negative(self - self.value)
        self.trace.require_not_negative(self.value - self)
        return self.value

    def bit_length(self) -> int:
        bits = self.value.bit_length()
        self.trace.require_not_negative(self - (1 << bits >> 1))
        self.trace.require_not_negative((1 << bits) - 1 - self)
        return bits


def _example(x: Any) -> int:
    return x.value if type(x) is Size else x


def _quotient(trace: Trace, dividend: Any, divisor: Any) -> Size:
    known, divisors = _ANY, trace.range_of(divisor)
    if divisors[0] > 0:
        ends = [a // b for a in trace.range_of(dividend) for b in divisors]
        known = min(ends), max(ends)
    return trace.derived("{} // {}", (dividend, divisor), _example(dividend) // _example(divisor), known)


def is_between(low: int, x: Any, high: int) -> bool:
    """low < x < high. Unlike two comparisons, it leaves a condition that holds on both sides of the range."""
    if type(x) is not Size:
        return low < x < high
    holds = _example(low) < x.value < _example(high)
    return bool(x.trace.derived("{} < {} < {}", (low, x, high), int(holds), (0, 1)))


class Source:
    """Lines of Python that check a trace's conditions, and work out sizes from its inputs."""

    def __init__(self, trace: Trace) -> None:
        self.lines: list[str] = []
        self._trace, self._names = trace, {}  # type: ignore[var-annotated]

    def check(self, otherwise: str) -> None:
        """In the order in which they arose, since one may keep a later one from dividing by zero."""
        for terms, (low, high) in self._trace.conditions.items():
            x = self.name(Size(self._trace, terms, 0, 0))
            limits = [f"{x} < {low}"] * (low > _ANY[0]) + [f"{x} > {high}"] * (high < _ANY[1])
            self.lines.append(f"if {f'{x} != {low}' if low == high else ' or '.join(limits)}: {otherwise}")

    def name(self, x: Any) -> str:
        """A variable that holds x, or a literal."""
        if type(x) is not Size:
            return repr(x)
        products = ["*".join([repr(c)] * (c != 1) + [*map(self._atom, product)]) for product, c in x.terms]
        text = " + ".join(products + [repr(x.constant)] * (x.constant != 0))
        return text if text.isidentifier() else self._variable(text)

    def _atom(self, name: str) -> str:
        atom = self._trace.atoms[name]
        return self._variable(atom.template.format(*map(self.name, atom.operands))) if atom.template else name

    def _variable(self, text: str) -> str:
        if text not in self._names:
            self._names[text] = f"v{len(self._names)}"
            self.lines.append(f"{self._names[text]} = {text}")
        return self._names[text]
