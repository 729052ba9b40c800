"""DTensors on two gloo ranks, against the same work in one process. Each rank runs this file."""

import concurrent.futures
import copy
import itertools
import logging
import sys
import warnings

import pytest

import gpuact as ga
from tests.processes import run_python
from tests.tensors import USES, tensor, torch, value_and_gradients

ELEMENTWISE = "mask", "formula", "swiglu", "glu", "prelu"


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (torch.nn.Linear(*shape) for shape in [(4, 6), (4, 6), (6, 4)])

    def forward(self, x):
        return self.down(ga.swiglu(self.gate(x), self.up(x)))


def check_every_placement(mesh):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    def forms(x):
        yield DTensor.from_local(x / 2, mesh, [Partial()])
        for placement in Replicate(), *map(Shard, range(x.ndim)):
            yield distribute_tensor(x, mesh, [placement])

    for use in (use for use in USES if use.name in ELEMENTWISE):
        inputs = use.inputs("cpu")
        y = use.theirs(*inputs)
        want = y, *torch.autograd.grad(y.square().sum(), inputs)
        for spread in itertools.product(*(forms(x.detach()) for x in inputs)):
            y = use.ours(*(x.requires_grad_() for x in spread))
            got = y, *torch.autograd.grad(y.square().sum(), spread)
            torch.testing.assert_close([x.full_tensor() for x in got], list(want))

    columns = distribute_tensor(tensor((3, 4), "cpu"), mesh, [Shard(1)])
    assert ga.swiglu(columns, columns).placements == (Shard(1),)
    with pytest.raises(TypeError, match="not elementwise"):
        ga.softmax(columns)
    with pytest.raises(TypeError, match="up is not a DTensor"):
        ga.swiglu(columns, tensor((3, 4), "cpu"))


def check_tensor_parallel_mlp(mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.manual_seed(0)
    whole, x = Mlp().double(), tensor((3, 4), "cpu")
    want = value_and_gradients(lambda *_: whole(x), *whole.parameters())
    for is_local, is_compiled in (True, False), (False, False), (False, True):
        plan = {name: ColwiseParallel(use_local_output=is_local) for name in ("gate", "up")}
        model = parallelize_module(copy.deepcopy(whole), mesh, plan | {"down": RowwiseParallel()})
        forward = torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model
        y, *gradients = value_and_gradients(lambda *_, forward=forward: forward(x), *model.parameters())
        torch.testing.assert_close((y, *(gradient.full_tensor() for gradient in gradients)), want)


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks(tmp_path):
    def rank(k):
        return run_python(
            "-m", __name__, str(k), str(tmp_path / "store"), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1
        )

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert [output.split()[-1] for output in pool.map(rank, range(2))] == ["agreed"] * 2


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)  # gloo says which collectives it lacks
    distributed = torch.distributed
    distributed.init_process_group(
        "gloo", rank=int(sys.argv[1]), world_size=2, store=distributed.FileStore(sys.argv[2], 2)
    )
    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    check_every_placement(mesh)
    check_tensor_parallel_mlp(mesh)
    distributed.destroy_process_group()
    print("agreed")
