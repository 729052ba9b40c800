"""The loss of Transformers' causal language models, without its float32 copies of the logits."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

import gpuact as ga
from gpuact.nn.forwards import is_ordinary
from gpuact.nn.tracing import Unproven, names_in_forward


def causal_lm_loss(
    logits: torch.Tensor,
    labels: torch.Tensor,
    vocab_size: int,
    num_items_in_batch: torch.Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: torch.Tensor | None = None,
    **kwargs: Any,
) -> torch.Tensor:
    # Transformers' float32 copy of float64 logits is smaller than they are.
    if not is_ordinary(logits) or logits.dtype == torch.float64:
        return _stock()(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    rows, targets = logits.reshape(-1, vocab_size), shift_labels.reshape(-1).to(logits.device)
    arguments = rows, targets, num_items_in_batch, ignore_index
    # Beside float32 logits, keeping each row's totals would save more than Transformers does.
    if logits.dtype == torch.float32 and _can_recompute():
        return checkpoint(_mean_loss, *arguments, use_reentrant=False, preserve_rng_state=False)
    return _mean_loss(*arguments)


def _mean_loss(rows: torch.Tensor, targets: torch.Tensor, count: Any, ignore_index: int) -> torch.Tensor:
    total = ga.cross_entropy(rows, targets, reduction="sum", ignore_index=ignore_index)
    # Dividing here keeps Transformers' NaN for a batch with no labels.
    count = (targets != ignore_index).sum() if count is None else count
    return total / (count.to(total.device) if isinstance(count, torch.Tensor) else count)


def _can_recompute() -> bool:
    """A compiler chooses for itself what to keep, and torch.func forbids checkpoints."""
    return not (torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active())


def _stock() -> Any:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return ForCausalLMLoss


def has_loss(module: torch.nn.Module) -> bool:
    """Whether `module` is a Transformers model whose forward asks for its `loss_function`."""
    modeling = sys.modules.get("transformers.modeling_utils")
    is_model = modeling is not None and isinstance(module, modeling.PreTrainedModel)
    return is_model and "loss_function" in names_in_forward(module)


def install(model: torch.nn.Module) -> None:
    if hasattr(model, "_loss_function") or model.loss_function is not _stock():
        raise Unproven("its loss is not Transformers' own causal one")
    model.loss_function = causal_lm_loss


def is_installed(module: torch.nn.Module) -> bool:
    return vars(module).get("_loss_function") is causal_lm_loss


def uninstall(model: torch.nn.Module) -> None:
    del model._loss_function
