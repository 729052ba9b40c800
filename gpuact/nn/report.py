"""What `patch` did to a model."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple


class Entry(NamedTuple):
    name: str
    kind: str
    is_replaced: bool
    detail: str


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table. Modules have the names of `named_modules`, where the model itself is ""."""

    entries: tuple[Entry, ...]

    @property
    def replaced(self) -> list[str]:
        """The names of the modules that use gpuact."""
        return [entry.name for entry in self.entries if entry.is_replaced]

    @property
    def left(self) -> dict[str, str]:
        """The reason for each module that might have used gpuact, and does not."""
        return {entry.name: entry.detail for entry in self.entries if not entry.is_replaced}

    def __repr__(self) -> str:
        groups = defaultdict(list)
        for entry in sorted(self.entries, key=lambda entry: not entry.is_replaced):
            outcome = f"uses {entry.detail}" if entry.is_replaced else f"left: {entry.detail}"
            groups[_without_numbers(entry.name), entry.kind, outcome].append(entry.name or "(the model)")
        rows = [("module", "class", "count", "outcome")] + [
            (pattern if len(names) > 1 else names[0], kind, str(len(names)), outcome)
            for (pattern, kind, outcome), names in groups.items()
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _without_numbers(name: str) -> str:
    return ".".join("*" if part.isdigit() else part for part in name.split("."))
