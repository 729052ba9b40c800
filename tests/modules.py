"""Comparing a patched PyTorch module with its stock twin."""

import copy

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch")

from gpuact.nn import patch  # noqa: E402


def twins(stock):
    """The module, a patched copy of it, and the report."""
    patched = copy.deepcopy(stock)
    return stock, patched, patch(patched)


def gradients(module):
    """Takes the gradients out of `module`."""
    found = {name: value.grad for name, value in module.named_parameters() if value.grad is not None}
    module.zero_grad()
    return found


def output_and_gradients(module, x):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    y = module(x.clone())
    y.backward(torch.randn_like(y))
    return y, x.grad, gradients(module)


def assert_alike(patched, stock, x, **tolerances):
    torch.testing.assert_close(output_and_gradients(patched, x), output_and_gradients(stock, x), **tolerances)


def nodes_before(tensor):
    """The names of the autograd nodes that lead to `tensor`."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.name() for node in seen]


def saved_bytes(run):
    """The size of the memory that `run` saves for backward."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run()
    return sum(storage.nbytes() for storage in storages.values())
