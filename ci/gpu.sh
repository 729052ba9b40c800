#!/usr/bin/env bash
# Check and time the CUDA backend: ci/gpu.sh FOLDER [STAGE...]
#
# Runs from a bare checkout with the installed packages and no network, and stops after DEADLINE seconds.
# Each stage has a time limit and a log in FOLDER. Only a failed smoke test stops the rest.
set -uo pipefail

folder=$(realpath -m "${1:?usage: ci/gpu.sh FOLDER [STAGE...]}")
chosen=" ${*:2} "
cd "$(dirname "$0")/.." && mkdir -p "$folder" && : >"$folder/stages.txt" || exit
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python=${PYTHON:-python3}
deadline=${DEADLINE:-570}
export folder scratch python PYTHONUNBUFFERED=1
export GPUACT_CACHE_DIR=${GPUACT_CACHE_DIR:-$scratch/kernels} # one for all stages
export TORCHINDUCTOR_COMPILE_THREADS=1                        # the warm-up is parallel already

# With no GPU the tests would pass on the emulator, so this stage must fail.
smoke() {
    "$python" -c 'import cupy, torch; assert cupy.arange(3).sum() == torch.arange(3).cuda().sum().item()' &&
        "$python" -m pytest tests/test_cuda_tour.py -k smoke -x -q --tb=short -p no:cacheprovider
}

versions() {
    nvidia-smi
    compute-sanitizer --version
    "$python" -m pip list 2>/dev/null | grep -iE 'cuda|cupy|nvjitlink|numba|numpy|torch|triton|transformers'
    "$python" -m gpuact
}

# in_shards NAME PROCESSES SHARDS PYTEST_ARGUMENT...: neighbouring tests share kernels, and so a shard.
in_shards() {
    local work=$scratch/$1
    mkdir -p "$work" "$folder/$1"
    "$python" -m pytest "${@:4}" --collect-only -q >"$work/collected" || cat "$work/collected"
    grep '^tests/.*::' "$work/collected" >"$work/ids" || return
    (cd "$work" && split -d -e -n "l/$3" ids shard && ls shard*) |
        xargs -n 1 -P "$2" bash -c 'shard "$0" "$1"' "$1" && ! grep -q '^ERROR' "$work/collected"
}

# A pool's padding would hide an overrun from the sanitizer, so there both libraries go without one.
shard() {
    local log=$folder/$1/$2.log command=("$python" -m pytest)
    if [[ $1 != tests ]]; then
        command=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1
            compute-sanitizer --tool "$1" --kernel-name kns=gpuact --report-api-errors no --error-exitcode 1
            "$python" -c 'import cupy, pytest, sys; cupy.cuda.set_allocator(None); sys.exit(pytest.main())')
    fi
    OMP_NUM_THREADS=2 "${command[@]}" "@$scratch/$1/$2" -q --tb=short -rfEs -p no:cacheprovider \
        --basetemp "$scratch/$1/tmp-$2" >"$log" 2>&1
    local status=$?
    grep -E '^(FAILED|ERROR|SKIPPED)|SUMMARY| in [0-9.]+s' "$log"
    return $((status != 0))
}

tests() { in_shards tests "$(nproc)" $((3 * $(nproc))) -k cuda; }
memcheck() { in_shards memcheck 4 4 tests/test_cuda_tour.py tests/test_cuda_tiling.py; }
racecheck() { in_shards racecheck 4 4 tests/test_cuda_tour.py tests/test_cuda_tiling.py -k 'not tensors'; }
accuracy() { "$python" -m benchmarks.accuracy --device cuda --jobs 3 --save "$folder"; }
warm() { "$python" -m benchmarks --device cuda --warm; }
speed() { "$python" -m benchmarks --device cuda --save "$folder"; }
llama() { "$python" -m benchmarks.llama --device cuda; }
export -f smoke versions in_shards shard tests memcheck racecheck accuracy warm speed llama

is_chosen() { [[ $chosen == "  " || $chosen == *" $1 "* ]]; }

# stage NAME SECONDS. An interrupt comes first, so that pytest and the benchmark still print their summaries.
stage() {
    is_chosen "$1" || return 0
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
    [[ $outcome == passed ]]
}

if ! stage smoke 90; then
    tail -n 40 "$folder/smoke.log"
    exit 1
fi
# The checks share the GPU. The timings have it alone, and the benchmark leaves time for the model.
for check in versions tests memcheck racecheck accuracy; do
    stage $check 240 &
done
wait
model_seconds=$(is_chosen llama && echo 75 || echo 0)
stage warm 90
stage speed $((deadline - SECONDS - model_seconds))
stage llama "$deadline"

grep -shE '^(FAILED|ERROR)' "$folder"/{tests,memcheck,racecheck}.log | head -n 15 | cut -c 1-200
grep -shE 'SUMMARY|OVER THE BOUND' "$folder"/{memcheck,racecheck,accuracy}.log | head -n 15
grep -shE '^(met|MISSED|FAILED)|; target|differ' "$folder"/{speed,llama}.log
cat "$folder/stages.txt"
grep -q . "$folder/stages.txt" && ! grep -qv passed "$folder/stages.txt"
