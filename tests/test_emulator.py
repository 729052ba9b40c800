"""The emulator vouches for the CUDA kernels, so it must catch what it claims to catch."""

import numpy as np
import pytest

from tests.emulator import cupy
from tests.emulator.errors import KernelFault, LaunchError, UnsupportedPTX
from tests.emulator.machine import Kernel
from tests.emulator.meters import Counts

# Each thread starts with its index in %i, the address of its own word in %word, and that word in %x.
# It ends by storing %x there.
TEMPLATE = """
.extern .shared .align 16 .b8 tile[];
.visible .entry kernel(.param .u64 words) .maxntid 256, 1, 1
{
    .reg .pred %p;
    .reg .b32 %i, %x, %y, %slot;
    .reg .b64 %word, %a;
    mov.u32 %i, %tid.x;
    ld.param.u64 %word, [words];
    mad.wide.u32 %word, %i, 4, %word;
    ld.global.u32 %x, [%word];
    mov.u32 %slot, tile;
    mad.lo.u32 %slot, %i, 4, %slot;
    BODY
    st.global.u32 [%word], %x;
    ret;
}
"""
INDICES = np.arange(64, dtype=np.uint32)

WRITE_OWN = "st.shared.u32 [%slot], %x;"
READ_OTHER = "xor.b32 %y, %slot, 128; ld.shared.u32 %x, [%y];"
BARRIER = "bar.sync 0;"


def load(body=""):
    return Kernel(TEMPLATE.replace("BODY", body), "kernel")


def launch(kernel, address, blocks=1, threads=1, shared_bytes=256, counts=None):
    kernel.launch((blocks,), (threads,), [address.to_bytes(8, "little")], shared_bytes, counts)


def run(body, words=INDICES, counts=None):
    words = cupy.asarray(words)
    launch(load(body), words.data.ptr, threads=len(words), counts=counts)
    return words.get()


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("ld.global.u32 %x, [%word+4];", "out of bounds"),
        ("st.global.u32 [%word+-4], %x;", "out of bounds"),
        ("ld.shared.u32 %x, [%slot+4];", "out of bounds"),
        ("ld.global.v2.u32 {%x, %y}, [%word];", "misaligned"),
        (WRITE_OWN + READ_OTHER, "another thread wrote"),
        (WRITE_OWN + BARRIER + READ_OTHER + WRITE_OWN, "another thread read"),
        (f"ld.shared.u32 %y, [tile+252]; setp.eq.u32 %p, %i, 63; @%p {WRITE_OWN}", "another thread read"),
        ("st.shared.u32 [tile], %i;", "two threads wrote"),
        ("setp.lt.u32 %p, %i, 32; @%p bar.sync 0; @!%p bar.sync 0;", "different barriers"),
        ("setp.lt.u32 %p, %i, 16; @%p shfl.sync.bfly.b32 %x, %x, 1, 31, -1; bar.sync 0;", "member mask"),
        ("setp.ge.u32 %p, %i, 16; @%p ret; shfl.sync.bfly.b32 %x, %x, 16, 31, -1;", "takes no part"),
    ],
)
def test_undefined_behaviour_is_a_fault(body, fault):
    with pytest.raises(KernelFault, match=fault):
        run(body)


@pytest.mark.parametrize("body", ["frobnicate.u32 %x, %x;", "add.rz.f32 %x, %x, %x;", "mov.u32 %x, %clock;"])
def test_what_is_not_modelled_is_refused(body):
    with pytest.raises(UnsupportedPTX):
        load(body)


@pytest.mark.parametrize(
    ("shape", "complaint"),
    [
        ({"blocks": 0}, "grid"),
        ({"threads": 257}, "allows 256"),
        ({"shared_bytes": 48 * 1024 + 1}, "shared memory"),
    ],
)
def test_a_bad_launch_is_refused(shape, complaint):
    with pytest.raises(LaunchError, match=complaint):
        launch(load(), 0, **shape)


def test_accesses_and_instructions_are_counted():
    """Every eighth thread of two warps reads once more: 4 bytes of a sector each."""
    run(
        "and.b32 %y, %i, 7; setp.eq.u32 %p, %y, 0; @%p ld.global.s32 %x, [%word];",
        counts=(counts := Counts()),
    )
    assert (*counts.loaded.values(), *counts.stored.values()) == (256 + 32, 256)
    assert (*counts.used.values(), *counts.touched.values()) == (512 + 32, 512 + 256)
    assert (counts.opcodes["ld.global.s32"], counts.issued["ld.global.s32"]) == (8, 2)


def test_freed_memory_is_out_of_bounds():
    address = cupy.zeros(1).data.ptr
    with pytest.raises(KernelFault, match="no live allocation"):
        launch(load(), address)


def test_memory_of_another_device_is_a_fault():
    with cupy.cuda.Device(1):
        words = cupy.zeros(1)
    with pytest.raises(KernelFault, match="memory of device 1"):
        launch(load(), words.data.ptr)


def test_device_memory_starts_poisoned_and_stays_off_the_host():
    fresh = cupy.empty(3, np.float32)
    assert np.isnan(fresh.get()).all()
    with pytest.raises(TypeError, match="Implicit conversion"):
        np.asarray(fresh)


TRIANGULAR_NUMBER = """
    mov.u32 %y, %x;
again:
    setp.eq.u32 %p, %y, 0;
    @%p bra done;
    sub.u32 %y, %y, 1;
    add.u32 %x, %x, %y;
    bra again;
done:
"""


@pytest.mark.parametrize(
    ("body", "want"),
    [
        (WRITE_OWN + BARRIER + READ_OTHER, INDICES ^ 32),
        ("shfl.sync.down.b32 %x, %x, 1, 31, -1;", np.minimum(INDICES + 1, INDICES | 31)),
        ("setp.lt.u32 %p, %i, 35; vote.sync.ballot.b32 %x, %p, -1;", np.repeat([0xFFFFFFFF, 0b111], 32)),
        (TRIANGULAR_NUMBER, INDICES.cumsum()),
        (TRIANGULAR_NUMBER + "shfl.sync.bfly.b32 %x, %x, 5, 31, -1;", INDICES.cumsum()[INDICES ^ 5]),
        ("{ .reg .b32 %x; mov.u32 %x, 7; }", INDICES),
        ("ld.param.u64 %a, [words]; atom.global.add.u32 %y, [%a], 1; ld.global.u32 %x, [%a];", [64] * 64),
    ],
)
def test_threads_cooperate_and_diverge(body, want):
    np.testing.assert_array_equal(run(body), want)


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("fma.rn.f32 %x, 0f3F800800, 0f3F800800, 0fBF800000;", 0x3A000400),
        (
            "mov.b64 %a, {1, 0x3FF00000}; fma.rn.f64 %a, %a, %a, 0dBFF0000000000002; mov.b64 {_, %x}, %a;",
            0x39700000,
        ),
        ("mul.hi.u64 %a, -1, -3; cvt.u32.u64 %x, %a;", 2**32 - 4),
        ("mul.hi.s64 %a, -5, 0x4000000000000000; cvt.u32.u64 %x, %a;", 2**32 - 2),
        ("div.s32 %x, -7, 2;", 2**32 - 3),
        ("mad.lo.cc.u32 %y, -1, 3, 5; madc.hi.u32 %x, -1, 3, 0;", 3),
        ("sub.cc.u32 %y, 1, 2; subc.u32 %x, 7, 2;", 4),
        ("shr.s32 %x, -8, 40;", 0xFFFFFFFF),
        ("shf.l.wrap.b32 %x, 0xAB000000, 0x12345678, 40;", 0x345678AB),
        ("bfe.s32 %x, 0x0A50, 8, 4;", 0xFFFFFFFA),
        ("bfi.b32 %x, 0xAB, 0x1234, 4, 4;", 0x12B4),
        ("prmt.b32 %x, 0x33221180, 0x77665544, 0x8741;", 0xFF774411),
        ("clz.b64 %x, 0x100;", 55),
        ("popc.b32 %x, 0xF1;", 5),
        ("cvt.rni.s32.f32 %x, 0f40200000;", 2),
        ("cvt.rzi.s32.f32 %x, 0f7F800000;", 2**31 - 1),
        ("cvt.rmi.f32.f32 %x, 0fBF000000;", 0xBF800000),
        ("add.sat.f32 %x, 0f3F800000, 0f3F800000;", 0x3F800000),
        ("max.f32 %x, 0f7F800001, 0f3F800000;", 0x3F800000),
        ("max.NaN.f32 %x, 0fFFC00000, 0f3F800000;", 0x7FFFFFFF),
        ("min.f32 %x, 0f00000000, 0f80000000;", 0x80000000),
        ("cvt.rn.bf16x2.f32 %x, 0f3F808000, 0f3F818000;", 0x3F803F82),
        ("cvt.rn.f16x2.f32 %x, 0fFFC00000, 0f477FF000;", 0x7FFF7C00),
        ("ex2.approx.ftz.f32 %x, 0f00000000;", 0x3F800000),
        ("ex2.approx.ftz.f32 %x, 0fC3020000;", 0),
        ("rcp.approx.ftz.f32 %x, 0f007FFFFF;", 0x7F800000),
    ],
)
def test_arithmetic_is_the_hardwares(body, want):
    assert run(body, INDICES[:1]) == [want]


@pytest.mark.parametrize(("name", "exact", "ulps"), [("ex2", np.exp2, 2), ("rcp", np.reciprocal, 1)])
def test_approximations_use_their_documented_error(name, exact, ulps):
    x = np.linspace(0.1, 20, 256, dtype=np.float32)
    got, want = run(f"{name}.approx.ftz.f32 %x, %x;", x), exact(x.astype(np.float64))
    assert 0.75 * ulps < np.max(np.abs(got - want) / np.spacing(got)) <= ulps
