"""What stored ops refer to. These names are part of the format, so they stay where they are."""

from __future__ import annotations

import uuid

import cloudpickle

from gpuact.ops import custom


def formula(functions: bytes, tokens: tuple[uuid.UUID, ...]) -> custom.UserOp:
    return custom.from_functions(cloudpickle.loads(functions), tokens)
