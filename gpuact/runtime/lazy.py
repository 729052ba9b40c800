"""`functools.cached_property` without the lock, which a forked child could inherit held."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, of: Any, owner: type) -> T:
        return self if of is None else vars(of).setdefault(self._compute.__name__, self._compute(of))  # type: ignore[return-value]
