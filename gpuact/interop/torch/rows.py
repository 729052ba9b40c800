"""The Jacobians of the row ops, in differentiable calls. A confident winner keeps its small gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuact.interop.torch.operands import widened
from gpuact.ops import loss, softmax
from gpuact.runtime.rule import RESULT
from gpuact.runtime.task import Task


class Jacobian(NamedTuple):
    """Of the result by the first input."""

    times: Callable[[Tensor], Tensor]
    transposed_times: Callable[[Tensor], Tensor]


def jacobian(task: Task, known: Mapping[int, Any]) -> Jacobian:
    if type(task.rule) not in _JACOBIANS:
        raise NotImplementedError(f"this result cannot be differentiated; differentiate {task.name} itself")
    return _JACOBIANS[type(task.rule)](task.rule, known, *task.numbers.tolist())


def _softmax(rule: softmax.Softmax, known: Mapping[int, Any], scale: float) -> Jacobian:
    y, mask, axis, dtype = widened(known[RESULT]), known[1], rule.axis, known[RESULT].dtype
    p = y.exp() if rule.is_log else y
    is_winner, is_kept = p > 0.75, (p > 0).any(axis, keepdim=True)
    if mask is not None:
        is_kept = is_kept & mask
    if rule.causal:
        is_kept = is_kept & y.new_ones(y.shape[-2:], dtype=torch.bool).tril(y.shape[-1] - y.shape[-2])

    def total(terms: Tensor) -> Tensor:
        return terms.sum(axis, keepdim=True)

    def centred(v: Tensor) -> Tensor:
        """v less its mean under p. Measured from the winner's v, the winner's own term is exactly 0."""
        v = widened(v) - total(torch.where(is_winner, widened(v), 0))
        return v - total(p * torch.where(p == 0, 0, v))

    def symmetric(v: Tensor) -> Tensor:
        return p * centred(torch.where(p == 0, 0, v))

    def log_transposed(dy: Tensor) -> Tensor:
        dy = torch.where(is_kept, widened(dy), 0)
        rest = total(torch.where(is_winner, 0, dy))
        return torch.where(is_winner, -dy * y.expm1() - p * rest, dy - p * total(dy))

    def finished(product: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda v: torch.where(is_kept | y.isnan(), scale * product(v), 0).to(dtype)

    return Jacobian(*map(finished, (centred, log_transposed) if rule.is_log else (symmetric, symmetric)))


def _logsumexp(rule: softmax.LogSumExp, known: Mapping[int, Any]) -> Jacobian:
    x, axis = known[0], rule.axis
    p = softmax.softmax(widened(x), axis=axis)
    return Jacobian(
        lambda dx: _product(p, dx).sum(axis, keepdim=rule.keepdims).to(x.dtype),
        lambda dy: _product(p, dy if rule.keepdims else dy.unsqueeze(axis)).to(x.dtype),
    )


def _cross_entropy(
    rule: loss.CrossEntropy, known: Mapping[int, Any], smoothing: float, softcap: float, z_loss: float
) -> Jacobian:
    logits, labels, weight = known[0], known[1].long().unsqueeze(-1), known[2]
    is_counted, classes = labels != rule.ignore_index, logits.shape[rule.axis]
    z = torch.where(is_counted, widened(logits).movedim(rule.axis, -1), 0)
    is_label = labels == torch.arange(classes, device=z.device)
    weight = z.new_ones(classes) if weight is None else widened(weight)
    importance = torch.where(is_label & is_counted, weight, 0).sum(-1, keepdim=True)
    squashed = torch.tanh(z / softcap) if softcap else None
    if squashed is not None:
        z = torch.where(z == -math.inf, z, softcap * squashed)
    log_p, spread = softmax.log_softmax(z), smoothing / classes * weight
    p, is_live = log_p.exp(), is_counted & (z != -math.inf).any(-1, keepdim=True)
    slopes = (1 - smoothing) * importance * torch.where(is_label, log_p.expm1(), p) + (
        spread.sum() * p - spread
    )
    if z_loss:
        slopes = slopes + 2 * z_loss * importance * p * torch.where(
            is_live, softmax.logsumexp(z, keepdims=True), 0
        )
    if squashed is not None:
        slopes = slopes * (1 - squashed * squashed)
    if rule.reduction == "mean":
        divisor = importance.sum()
        slopes = slopes / torch.where(divisor == 0, math.inf, divisor)
    is_invalid = is_counted & ((labels < 0) | (labels >= classes))
    slopes = torch.where(is_invalid, math.nan, torch.where(is_live, slopes, 0)).movedim(-1, rule.axis)
    if rule.reduction == "none":
        return Jacobian(
            lambda dx: _product(slopes, dx).sum(rule.axis),
            lambda dy: _product(slopes, dy.unsqueeze(rule.axis)).to(logits.dtype),
        )
    return Jacobian(lambda dx: _product(slopes, dx).sum(), lambda dy: _product(slopes, dy).to(logits.dtype))


def _product(slope: Tensor, v: Tensor) -> Tensor:
    """slope·v, where a zero slope hides an inf or NaN. Elsewhere it can still be differentiated at 0."""
    return slope * torch.where((slope == 0) & ~v.isfinite(), 0, v)


_JACOBIANS: dict[type, Callable[..., Jacobian]] = {
    softmax.Softmax: _softmax,
    softmax.LogSumExp: _logsumexp,
    loss.CrossEntropy: _cross_entropy,
}
