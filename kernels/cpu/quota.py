"""A container's limit on CPU time. More threads than it pays for get the whole process paused."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path = Path("/")) -> float:
    """How many CPUs the process's control groups allow, rounded up; infinity without a limit."""
    quota = math.inf
    for files in _limit_files(root):
        # No limit is spelled "max" in version 2 and -1 in version 1.
        with contextlib.suppress(OSError, ValueError):
            allowed, period = map(int, " ".join(map(Path.read_text, files)).split())
            if allowed > 0 and period > 0:
                quota = min(quota, -(-allowed // period))
    return quota


def _limit_files(root: Path) -> Iterator[list[Path]]:
    """For the process's group and each one above it. A container may have its own mounted as the top."""
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            if not controllers:
                yield [folder / "cpu.max"]
            elif "cpu" in controllers.split(","):
                yield [folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"]
