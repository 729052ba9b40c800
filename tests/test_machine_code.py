"""What the CUDA kernels compile to. Their speed can only be measured on a GPU, but its causes show here."""

import functools
import inspect
import itertools
import re
import shutil
import struct
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16

import gpuact as ga
from tests import emulator
from tests.arrays import normal
from tests.backends import load_backend, needs_emulator, planning_for, require, smaller_gpu
from tests.emulator.meters import WARP_SIZE

CAPABILITIES = [(7, 5), (8, 0), (9, 0), (10, 0), (12, 0)]
H100 = (9, 0)

# In a second, an H100 executes about 30·10¹² instructions and moves 3·10¹² bytes.
INSTRUCTIONS_PER_BYTE = 10

SHF_EXECINSTR = 0x4
INSTRUCTION_BYTES = 16
LISTING_LINE = re.compile(
    r"/\*(?P<address>[0-9a-f]+)\*/\s+(?P<guard>@\S+)?\s*(?P<opcode>[\w.]+)(?P<operands>.*);"
)

WIDE_LOAD = re.compile(r"LDG(STS)?\..*128")
WIDE_STORE = re.compile(r"STG\..*128")
GLOBAL_ACCESS = re.compile(r"(LDG|STG)\.")
LOCAL_ACCESS = re.compile(r"LDL|STL")
FLOAT64_ARITHMETIC = re.compile(r"D(ADD|MUL|FMA|SETP|MNMX)|.*\.F64|MUFU\..*64H")
FLOAT_ATOMIC = re.compile(r"(ATOM[GS]?|REDG?)\.(.*\.)?(B?F\d\d|CAS)")

# Does what the real kernels must not, to show that the patterns above notice it on every architecture.
OFFENDER = """
.version 7.0
.target sm_75
.address_size 64
.visible .entry offender(.param .u64 pointer)
{
    .local .b32 table[64];
    .reg .b64 %global, %local;
    .reg .f32 %x;
    ld.param.u64 %global, [pointer];
    ld.global.u64 %local, [%global];
    st.local.u32 [table], 0;
    ld.local.f32 %x, [%local];
    red.global.add.f32 [%global], %x;
}
"""


def pullback_of(op, *inputs):
    y, pullback = op.vjp(*inputs)
    return pullback(y)


def loss_and_gradient(x, method="value_and_grad"):
    labels = load_backend("cuda").put(np.zeros(len(x), np.int64))
    return (
        ga.cross_entropy.value_and_grad(x, labels)
        if method == "value_and_grad"
        else pullback_of(ga.cross_entropy, x, labels)
    )


class Kind(NamedTuple):
    call: Callable
    dtype: type = np.float16
    shape: tuple = (64, 1024)
    passes: float = 2
    """How many arrays of that shape it must read or write."""


BIAS_GELU, CHANNEL_RELU = ga.bias_act.bind(activation="gelu"), ga.bias_act.bind(activation="relu", axis=1)

# Between them these launch every kernel, and take every route to memory.
BASIC_KINDS = {
    "contiguous": Kind(ga.gelu, bfloat16),
    "float64": Kind(ga.gelu, np.float64),
    "mask": Kind(lambda x: pullback_of(ga.relu, x), np.float32, passes=4),
    "sums": Kind(lambda x: BIAS_GELU.backward(x, x[0], x), shape=(512, 256), passes=3),
    "rows": Kind(ga.softmax),
    "long rows": Kind(ga.softmax, bfloat16, (2, 128_256), passes=3),
}
KINDS = BASIC_KINDS | {
    "two outputs": Kind(lambda x: ga.swiglu.backward(x, x, x), np.float32, passes=5),
    "strided": Kind(lambda x: ga.swiglu(x[:, :512], x[:, 512:]), passes=1.5),
    "shifted": Kind(lambda x: ga.silu(x[1:]), shape=(2**16,)),
    "small maps": Kind(lambda x: pullback_of(CHANNEL_RELU, x, x[0, :, 0, 0]), shape=(64, 16, 7, 7), passes=4),
    "drifting rows": Kind(ga.softmax.bind(axis=1), shape=(1, 21, 129, 129)),
    "drifting sums": Kind(
        lambda x: BIAS_GELU.backward(x[:, 1:], x[0, 1:], x[:, 1:]), shape=(128, 8192), passes=3
    ),
    "ragged rows": Kind(ga.softmax, shape=(256, 197)),
    "rows, backward": Kind(lambda x: ga.softmax.backward(x, x), passes=3),
    "columns, backward": Kind(lambda x: ga.softmax.backward(x, x, axis=0), passes=3),
    "loss": Kind(loss_and_gradient, bfloat16, (2, 50_257)),
    "loss, with its pullback": Kind(lambda x: loss_and_gradient(x, "vjp"), bfloat16, (2, 128_256), passes=3),
}


def kinds_for(capability):
    """sm_75 has code of its own. The later GPUs differ from the H100 only in the assembler."""
    return KINDS if capability in (H100, (7, 5)) else BASIC_KINDS


each_capability = pytest.mark.parametrize(
    "capability", CAPABILITIES, ids=lambda pair: "sm_{}{}".format(*pair)
)


class Instruction(NamedTuple):
    opcode: str
    successors: list


def link(ptx, capability):
    """With the real linker, which the emulator replaces."""
    from gpuact.kernels.cuda import compiler as cuda_compiler

    return inspect.unwrap(cuda_compiler.link)(ptx, capability)


def compile_cubins(kind, capability):
    """The kernels that a call would launch, compiled for another GPU if need be."""
    x = load_backend("cuda").xp.empty(kind.shape, kind.dtype)
    from gpuact.kernels.cuda import compiler

    device = mock.Mock(capability=capability, multiprocessors=132, shared_bytes=226 * 1024)
    with planning_for(device), mock.patch.object(compiler, "link", inspect.unwrap(compiler.link)):
        kind.call(x)
    return [call.args[0] for call in device.load.call_args_list]


def machine_code(cubin):
    """The executable sections of a 64-bit ELF file: the kernel and its subroutines."""
    (table,), (count,) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<H", cubin, 0x3C)
    headers = struct.iter_unpack("<8xQ8xQQ24x", cubin[table : table + 64 * count])
    return b"".join(cubin[offset : offset + size] for flags, offset, size in headers if flags & SHF_EXECINSTR)


@functools.cache
def find_disassembler():
    from cuda.pathfinder import find_nvidia_binary_utility

    return find_nvidia_binary_utility("nvdisasm") or shutil.which("nvdisasm")


def disassemble(cubins, capability):
    """Each named cubin's instructions, by address. nvdisasm starts slowly, so one run does them all."""
    require(find_disassembler(), "the CUDA disassembler (nvidia-cuda-nvdisasm)")
    sections = list(map(machine_code, cubins.values()))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "code")
        path.write_bytes(b"".join(sections))
        command = [find_disassembler(), "--binary", "SM{}{}".format(*capability), path]
        listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    code = {int(line["address"], 16): decode(line) for line in LISTING_LINE.finditer(listing)}
    spans = itertools.pairwise(itertools.accumulate(map(len, sections), initial=0))
    return {
        name: {address: code[address] for address in range(*span, INSTRUCTION_BYTES)}
        for name, span in zip(cubins, spans, strict=True)
    }


def decode(line):
    following, opcode = int(line["address"], 16) + INSTRUCTION_BYTES, line["opcode"]
    if not opcode.startswith(("BRA", "EXIT", "RET")):
        return Instruction(opcode, [following])
    *conditions, target = line["operands"].split(",")
    successors = [int(target, 16)] if opcode.startswith("BRA") else []
    return Instruction(opcode, [*successors, following] if line["guard"] or conditions else successors)


def matching(pattern, code):
    return {address for address, (opcode, _) in code.items() if pattern.match(opcode)}


@functools.cache
def kernels_of_each_kind(capability):
    """By kind, and position among the kernels of that call."""
    cubins = {
        (kind, position): cubin
        for kind, details in kinds_for(capability).items()
        for position, cubin in enumerate(compile_cubins(details, capability))
    }
    assert {kind for kind, _ in cubins} == set(kinds_for(capability))
    return disassemble(cubins | {"offender": link(OFFENDER, capability)}, capability)


def kernels_with(pattern, capability):
    return {name for name, code in kernels_of_each_kind(capability).items() if matching(pattern, code)}


@each_capability
def test_loads_and_stores_are_128_bits_wide(capability):
    wide = kernels_with(WIDE_LOAD, capability) & kernels_with(WIDE_STORE, capability)
    assert {kind for kind, _ in wide} == set(kinds_for(capability))


@each_capability
def test_nothing_spills_to_local_memory(capability):
    assert kernels_with(LOCAL_ACCESS, capability) == {"offender"}


@each_capability
def test_only_float64_kernels_compute_in_float64(capability):
    assert kernels_with(FLOAT64_ARITHMETIC, capability) == {("float64", 0)}


@each_capability
def test_sums_use_no_atomics(capability):
    """The order of atomic additions, and so the bits of their sum, would change from run to run."""
    assert kernels_with(FLOAT_ATOMIC, capability) == {"offender"}


@each_capability
def test_copies_to_shared_memory_are_waited_for(capability):
    copying = kernels_with(re.compile("LDGSTS"), capability)
    assert ({("rows", 0), ("long rows", 0)} <= copying) == (capability >= (8, 0))
    assert copying <= kernels_with(re.compile("LDGDEPBAR"), capability)


def instructions_per_byte(code):
    """On the path of whole vectors: all that can come before a 128-bit access. Branches count both ways."""
    accesses = matching(WIDE_LOAD, code) | matching(WIDE_STORE, code)
    edges = matching(GLOBAL_ACCESS, code) - accesses
    path, size = set(accesses), 0
    while size < len(path):
        size = len(path)
        for address in reversed(code):
            if address not in edges and path.intersection(code[address].successors):
                path.add(address)
    assert path & matching(re.compile("S2R"), code), "the path does not go back to the thread's index"
    return sum(code[address].opcode != "NOP" for address in path) / (16 * len(accesses))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32])
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_kernels_stay_memory_bound_on_an_h100(dtype, backward):
    def compile_op(op):
        method, count = op.backward if backward else op, len(op.inputs) + backward
        (cubin,) = compile_cubins(Kind(lambda x: method(*[x] * count), dtype), H100)
        return cubin

    gelus = [ga.gelu.bind(approximate=form) for form in ("tanh", "sigmoid")]
    cubins = {str(op): compile_op(op) for op in (*ga.activations.values(), *gelus, ga.swiglu, ga.geglu)}
    costs = {name: instructions_per_byte(code) for name, code in disassemble(cubins, H100).items()}
    assert {name: cost for name, cost in costs.items() if cost > INSTRUCTIONS_PER_BYTE} == {}


def machine_instructions(opcode):
    """For one of PTX. Its moves and casts only name registers, and the machine lacks some arithmetic."""
    if re.match(r"mov\.|(un)?pack\.|cvt\.u(32|64)\.u(32|64)", opcode):
        return 0
    return 8 if re.match(r"(div|rcp)\.rn", opcode) else 2 if re.match(r"(?!ld|st).*\.[bus]64$", opcode) else 1


OVER_THE_BUDGET = pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="shifting both loads and stores costs up to 12% more"
)


@needs_emulator
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[OVER_THE_BUDGET] * ("drifting" in name))
        for name in KINDS
        if name != "float64"
    ],
)
def test_every_kind_of_kernel_stays_memory_bound_on_an_h100(cuda, name):
    """Loops and edges need a run, so this counts PTX: each instruction of a warp, for all of its lanes."""
    kind = KINDS[name]
    x = cuda.put(normal(kind.shape, kind.dtype))
    with smaller_gpu(multiprocessors=1), emulator.recording(counts=True) as launches:
        kind.call(x)
    issued = sum((launch.counts.issued for launch in launches), Counter())
    instructions = WARP_SIZE * sum(machine_instructions(opcode) * count for opcode, count in issued.items())
    assert instructions / (kind.passes * x.nbytes) <= INSTRUCTIONS_PER_BYTE
