#!/usr/bin/env bash
# Every check that needs no GPU, in fresh virtual environments.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'wait; rm -rf "$work"' EXIT
export CI=true GPUACT_CACHE_DIR="$work/kernels"

# make_venv VERSION FOLDER: with that Python where there is one.
make_venv() {
    PYENV_VERSION=$1 "python$1" -m venv "$2" 2>/dev/null || python3 -m venv "$2"
}

# Only Python 3.12 and later get NumPy 2.5, which the CUDA compiler needs help with.
make_venv 3.12 "$work/main"
make_venv 3.11 "$work/frameworks"
main=$work/main/bin frameworks=$work/frameworks/bin

echo "== install"
"$main/pip" wheel -q --no-deps -w "$work" .
wheel=$(echo "$work"/gpuact-*.whl)
"$frameworks/pip" install -q --no-compile "${wheel}[models,notebooks,test]" torch==2.13.0 &
installing=$!
"$main/pip" install -q -e '.[test]' ruff
wait "$installing"

echo "== ruff and mypy"
"$main/ruff" check .
"$main/ruff" format --check .
"$main/mypy"

echo "== the wheel, from another folder"
(cd "$work" && "$frameworks/python" -m gpuact)

echo "== notebooks"
"$frameworks/python" ci/run_notebooks.py

echo "== the examples that download a model"
"$frameworks/python" examples/distilgpt2.py
"$frameworks/python" examples/finetune.py --steps 2 --batch 1 --length 32

echo "== the benchmarks still run"
"$frameworks/python" -m benchmarks --op silu dyt grad_silu --dtype float32 --size 1e5 --peer numpy --rounds 1
"$frameworks/python" -m benchmarks.accuracy --op silu --libraries gpuact --stride 100003

echo "== tests with PyTorch, on the oldest Python"
OMP_NUM_THREADS=1 "$frameworks/pytest" -q -n auto tests/test_{torch,nn_,docs,names,row_reference,stored}*.py

echo "== tests"
"$main/pytest" -q -n auto
