"""Putting gpuact into a model, and taking it out again."""

from __future__ import annotations

import torch

from gpuact.nn import forwards, loss, patterns, vocabulary
from gpuact.nn.report import Entry, Report
from gpuact.nn.tracing import Unproven, names_in_forward


def patch(model: torch.nn.Module) -> Report:
    """Make `model` use gpuact, in place, wherever that provably changes no result beyond rounding.

    That is its activation modules, its gated MLPs and, in a Transformers causal language model, its loss.

    >>> patch(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU(), torch.nn.ReLU()))
    module  class  count  outcome
    1       GELU   1      uses gelu
    2       ReLU   1      left: torch's keeps less memory for backward
    """
    entries = []
    for name, module in _named_modules(model):
        try:
            if replacement := _patch(module):
                entries.append(Entry(name, type(module).__name__, True, replacement))
        except Unproven as reason:
            if _is_patched(module) or loss.has_loss(module) or _mentions_activation(module):
                entries.append(Entry(name, type(module).__name__, False, str(reason)))
    return Report(tuple(entries))


def unpatch(model: torch.nn.Module) -> None:
    """Make `model` as it was before `patch`."""
    for _, module in _named_modules(model):
        for part in (forwards, loss):
            if part.is_installed(module):
                part.uninstall(module)


def _named_modules(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    return list(model.named_modules())


def _is_patched(module: torch.nn.Module) -> bool:
    return forwards.is_installed(module) or loss.is_installed(module)


def _patch(module: torch.nn.Module) -> str | None:
    """The ops that `module` now uses, or None if it has no part for them to play."""
    if _is_patched(module):
        raise Unproven("it is patched already")
    if loss.has_loss(module):
        loss.install(module)
        return "cross_entropy"
    if (forward := patterns.rewritten(module)) is None:
        return None
    if forwards.has_foreign_forward(module):
        raise Unproven("its forward has been replaced")
    if isinstance(module, torch.fx.GraphModule):
        raise Unproven("it is a graph, which copies and pickles in a way of its own")
    forwards.install(module, forward)
    return forward.description


def _mentions_activation(module: torch.nn.Module) -> bool:
    """A guess from names, which only keeps the report from listing every module."""
    names = names_in_forward(module)
    stored = [value for name, value in vars(module).items() if name in names and callable(value)]
    leaves = [child for name, child in module.named_children() if name in names and not any(child.children())]
    return bool(names & vocabulary.NAMES or stored) or any(map(_mentions_activation, leaves))
