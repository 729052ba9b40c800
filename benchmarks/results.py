"""Results as data: JSON lines, appended as they are measured. A later line replaces an earlier one's cell."""

import json
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.cells import LESS_WORK, PEER_NAMES, Cell

FOLDER = Path(__file__).with_name("results")


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    # What follows the last newline is nothing, or a line that was cut off.
    return map(json.loads, path.read_text("utf-8").split("\n")[:-1] if path.exists() else [])


def append_line(path: Path, line: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(line, ensure_ascii=False, separators=(",", ":")) + "\n")


def saved_setup(path: Path) -> dict[str, Any]:
    """The last run's hardware and versions, with the commands of all that wrote to the file."""
    setups = [line["setup"] for line in read_lines(path) if "setup" in line]
    commands = dict.fromkeys(command for setup in setups for command in setup["commands"])
    return setups[-1] | {"commands": list(commands)} if setups else {}


@dataclass(frozen=True)
class Record:
    cell: Cell
    quartiles: dict[str, list[float]]  # by entrant, in the unit of the suite's meter
    left_out: dict[str, str]
    crowded: bool  # another process was running, so the figures are not to be trusted

    def __getitem__(self, entrant: str) -> float:
        return self.quartiles[entrant][1]

    @property
    def fastest_peer(self) -> str | None:
        return min(PEER_NAMES.intersection(self.quartiles), key=self.__getitem__, default=None)

    @property
    def speedup(self) -> float:
        return self[self.fastest_peer] / self["gpuact"]

    @property
    def less_work(self) -> str:
        """What the peers skip here, if anything."""
        return LESS_WORK.get((self.cell.op, self.cell.direction), "")

    def as_line(self) -> dict[str, Any]:
        return vars(self) | {"cell": astuple(self.cell)}


@dataclass
class Run:
    """Everything measured on one device with one number of threads."""

    setup: dict[str, Any]
    records: dict[Cell, Record] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "Run":
        run = cls(saved_setup(path))
        for line in read_lines(path):
            if "cell" in line:
                cell = Cell(*(tuple(part) if isinstance(part, list) else part for part in line["cell"]))
                run.records[cell] = Record(**line | {"cell": cell})
        return run

    @property
    def title(self) -> str:
        threads = self.setup["threads"]
        cpu = f"CPU, {threads} thread{'s' * (threads > 1)}{', AVX2' * self.is_avx2}"
        return "GPU" if self.setup["device"] == "cuda" else cpu

    @property
    def is_avx2(self) -> bool:
        return self.setup.get("avx2", False)

    def select(self, *suites: str, **fields: Any) -> list[Record]:
        """The records that gpuact ran in. Each field is a value, or a collection of allowed values."""
        allowed = {name: [value] if isinstance(value, str | int) else value for name, value in fields.items()}
        return [
            record
            for cell, record in self.records.items()
            if cell.suite in suites
            and "gpuact" in record.quartiles
            and all(getattr(cell, name) in values for name, values in allowed.items())
        ]

    def contested(self, *suites: str, **fields: Any) -> list[Record]:
        """`select`, where a peer ran too."""
        return [record for record in self.select(*suites, **fields) if record.fastest_peer]
