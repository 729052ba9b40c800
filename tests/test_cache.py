"""The kernel cache on disk never changes a result and never stops a call."""

import functools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numba
import numpy as np
import pytest

import gpuact as ga
from gpuact.kernels import cache as kernel_cache
from gpuact.kernels.cpu.compiler import build
from tests.processes import ROOT, run_script


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def run(backend, cache):
    """Evaluates expressions such as `ga.relu`, at −2 and inf, in a new process that uses `cache`."""

    def run(*ops, cache=cache, **options):
        script = f"""
        from tests.backends import load_backend
        backend, x = load_backend({backend.name!r}), np.float32([-2, np.inf])
        for op in [{", ".join(ops)}]:
            print(*backend.call(op, x))
        """
        return run_script(script, GPUACT_CACHE_DIR=cache, **options).splitlines()

    return run


def snapshot(folder):
    return {path: path.stat().st_ino for path in folder.rglob("*") if path.is_file()}


def test_another_process_with_another_slope_compiles_nothing(run, cache):
    assert run("ga.leaky_relu.bind(negative_slope=0.5)") == ["-1.0 inf"]
    files = snapshot(cache)
    assert files
    assert run("ga.leaky_relu.bind(negative_slope=0.25)") == ["-0.5 inf"]
    assert snapshot(cache) == files


def test_concurrent_processes_each_get_the_kernel_they_asked_for(run):
    ops, want = ["ga.relu6", "ga.cube", "ga.hardtanh"], ["0.0 6.0", "-8.0 inf", "-1.0 1.0"]
    with ThreadPoolExecutor(2) as pool:
        forwards, backwards = pool.submit(run, *ops), pool.submit(run, *ops[::-1])
    assert forwards.result() == backwards.result()[::-1] == run(*ops) == want


def test_damaged_files_are_compiled_again(run, cache):
    def truncate(content):
        return content[: len(content) // 2]

    def invert_the_middle(content):
        start, end = len(content) // 4, len(content) * 3 // 4
        return content[:start] + bytes(255 - byte for byte in content[start:end]) + content[end:]

    assert run("ga.cube") == ["-8.0 inf"]
    for damage in (truncate, invert_the_middle):
        assert snapshot(cache)
        for path in snapshot(cache):
            path.write_bytes(damage(path.read_bytes()))
        assert run("ga.cube") == ["-8.0 inf"]


def test_a_folder_that_cannot_be_written(run, tmp_path):
    # Permissions do not stop root, but nobody can make a folder inside a file.
    (tmp_path / "file").touch()
    assert run("ga.cube", cache=tmp_path / "file" / "cache") == ["-8.0 inf"]


def test_edited_sources_take_effect(run, tmp_path):
    """The copy has a file in place of the link, as a clone without symbolic links does."""
    for name in ("gpuact", "kernels"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__", "kernels"))
    (tmp_path / "gpuact" / "kernels").write_text("../kernels")

    def limit():
        (line,) = run("ga.rational_tanh", cwd=tmp_path, PYTHONDONTWRITEBYTECODE=1)
        return float(line.split()[-1])

    assert limit() == pytest.approx(1.7159)
    for source in tmp_path.rglob("*.py"):
        source.write_bytes(source.read_bytes().replace(b"1.7159", b"2.7159"))
    assert limit() == pytest.approx(2.7159)


def test_the_two_byte_orders_of_bfloat16_have_their_own_kernels():
    x = np.array([-2, 3], ml_dtypes.bfloat16)
    assert ga.cube(x).tolist() == [-8, 27]
    assert ga.cube(x.view(np.uint16).byteswap().view(x.dtype.newbyteorder())).tolist() == [-8, 27]


def test_whatever_could_change_the_code_changes_the_key():
    def closure(value):
        return lambda: value

    values = [0, 0.0, -0.0, False, 1, 1.0, True, "1", (1,), ((1,),), None, np.float32(1), np.float64(1)]
    wrappers = [lambda value: value, closure, lambda value: functools.partial(closure, value=value)]
    keys = [[kernel_cache.key(wrap(value)) for wrap in wrappers for value in values] for _ in range(2)]
    assert keys[0] == keys[1]
    assert len(set(keys[0])) == len(keys[0])
    with pytest.raises(TypeError, match="repr"):
        kernel_cache.key(object())


@pytest.mark.parametrize("setting", ["OPT", "LOOP_VECTORIZE", "BOUNDSCHECK"])
def test_numbas_settings_are_in_the_key(setting, monkeypatch):
    before = kernel_cache.key()
    monkeypatch.setattr(numba.config, setting, int(not getattr(numba.config, setting)))
    assert kernel_cache.key() != before


def test_equal_options_that_differ_get_their_own_code():
    def constant(value):
        return lambda: value

    values = [0.0, -0.0, 1, True]
    assert repr([build(constant, value, signature=()).call() for value in values]) == repr(values)


def test_the_least_recently_used_entries_go_and_nothing_else_does(cache, monkeypatch):
    monkeypatch.setenv("GPUACT_CACHE_DIR", str(cache))
    monkeypatch.setattr(kernel_cache, "MAX_BYTES", 100 * 4096)
    names = [f"{number:08x}{0:024}.cpu" for number in range(1, 129)]
    cache.mkdir()
    foreign = {"notes.txt", f"{0:032}.cpu"}
    for name in foreign:
        (cache / name).write_text("not ours")
        os.utime(cache / name, (0, 0))
    for age, name in enumerate(names[:-1], 1):
        kernel_cache.fetch(name, lambda: b"code")
        os.utime(cache / name, (age, age))
    assert kernel_cache.fetch(names[0], lambda: b"compiled again") == b"code"
    kernel_cache.fetch(names[-1], lambda: b"code")
    assert set(os.listdir(cache)) == {*foreign, names[0], *names[-99:]}
