#!/usr/bin/env bash
# Check and time the CUDA backend: ci/gpu.sh FOLDER [STAGE...]
#
# Runs from a bare checkout with the installed packages and no network, in under 8 minutes on 16 cores.
# Each stage has a time limit and a log in FOLDER, and one that fails does not stop the rest.
set -uo pipefail

folder=$(realpath -m "${1:?usage: ci/gpu.sh FOLDER [STAGE...]}")
chosen=" ${*:2} "
cd "$(dirname "$0")/.." && mkdir -p "$folder" && : >"$folder/stages.txt" || exit
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python=${PYTHON:-python3}
deadline=${DEADLINE:-465}
export folder scratch python PYTHONUNBUFFERED=1
export GPUACT_CACHE_DIR=${GPUACT_CACHE_DIR:-$scratch/kernels} # one for all stages
export TORCHINDUCTOR_COMPILE_THREADS=1                        # the warm-up is parallel already

versions() {
    nvidia-smi
    compute-sanitizer --version
    "$python" -m pip list 2>/dev/null | grep -iE 'cuda|cupy|nvjitlink|numba|numpy|torch|triton|pytest'
    # With no GPU the tests would pass on the emulator, so this stage must fail.
    "$python" -c 'import cupy; assert cupy.arange(3).sum() == 3' && "$python" -m gpuact
}

# A shard is a run of neighbouring tests, since those share their kernels.
tests() {
    "$python" -m pytest -k cuda --collect-only -q >"$scratch/collected" || cat "$scratch/collected"
    grep '^tests/.*::' "$scratch/collected" >"$scratch/ids" || return
    mkdir -p "$folder/tests"
    (cd "$scratch" && split -d -e -n "l/$((3 * $(nproc)))" ids shard && ls shard*) |
        xargs -n 1 -P "$(nproc)" bash -c 'test_shard "$0"' && ! grep -q '^ERROR' "$scratch/collected"
}

test_shard() {
    OMP_NUM_THREADS=2 "$python" -m pytest "@$scratch/$1" -q --tb=short -rfEs -p no:cacheprovider \
        --basetemp "$scratch/tmp-$1" >"$folder/tests/$1.log" 2>&1
    local status=$?
    grep -E '^(FAILED|ERROR|SKIPPED)| in [0-9.]+s' "$folder/tests/$1.log"
    return $((status != 0))
}

# Every kind of kernel, on tails and odd views.
sanitize() {
    compute-sanitizer --tool "$1" --error-exitcode 1 "$python" - <<'PYTHON'
import itertools
import cupy as cp
import numpy as np
import gpuact as ga

cp.cuda.set_allocator(None)  # the pool's padding would hide an overrun
shapes = (1, 1), (3, 771), (5, 4104), (2, 150001)
views = np.s_[:], np.s_[:, 1:], np.s_[:, :-8], np.s_[::-1, ::2]
for dtype, shape, view in itertools.product(("float16", "float32"), shapes, views):
    x = cp.asarray(np.random.default_rng(0).standard_normal(shape).astype(dtype))[view]
    for op, *inputs in (
        (ga.relu, x),
        (ga.swiglu, x, x),
        (ga.softmax, x),
        (ga.softmax.bind(axis=0), x),
        (ga.bias_act.bind(activation="relu"), x, x[0]),
    ):
        y, pullback = op.vjp(*inputs)
        pullback(y)
    print(dtype, shape, view)
cp.cuda.Device().synchronize()
PYTHON
}

memcheck() { sanitize memcheck; }
racecheck() { sanitize racecheck; }
accuracy() { "$python" -m benchmarks.accuracy --device cuda --jobs 3 --save "$folder"; }
warm() { "$python" -m benchmarks --device cuda --warm; }
speed() { "$python" -m benchmarks --device cuda --save "$folder"; }
export -f versions tests test_shard sanitize memcheck racecheck accuracy warm speed

# stage NAME SECONDS. An interrupt comes first, so that pytest and the benchmark still print their summaries.
stage() {
    [[ $chosen == "  " || $chosen == *" $1 "* ]] || return 0
    local start=$SECONDS limit=$(($2 < deadline - SECONDS ? $2 : deadline - SECONDS)) outcome="out of time"
    if ((limit > 0)); then
        timeout --signal INT --kill-after 5 "$limit" bash -c "$1" >"$folder/$1.log" 2>&1 &
        wait $!
        case $? in
        0) outcome=passed ;;
        124 | 137) sleep 2 && kill -KILL -- "-$!" 2>/dev/null ;; # stragglers would disturb the timings
        *) outcome=FAILED ;;
        esac
    fi
    printf '%-10s %4d s  %s\n' "$1" $((SECONDS - start)) "$outcome" | tee -a "$folder/stages.txt"
}

stage versions 40
# The checks share the GPU. The benchmark has it alone, and takes whatever time is left.
for check in tests memcheck racecheck accuracy; do
    stage $check 180 &
done
wait
stage warm 120
stage speed "$deadline"

grep -shE '^(FAILED|ERROR)' "$folder/tests.log" | head -n 15 | cut -c 1-200
grep -shE 'SUMMARY|OVER THE BOUND' "$folder"/{memcheck,racecheck,accuracy}.log | head -n 15
grep -shE '^(met|MISSED|FAILED)' "$folder/speed.log"
cat "$folder/stages.txt"
grep -q . "$folder/stages.txt" && ! grep -qv passed "$folder/stages.txt"
