#!/usr/bin/env bash
# A sample of the CPU tests on 64-bit Arm, emulated by qemu-user. Any arguments replace the sample.
# Needs Debian or Ubuntu with Python 3.11 or later, and `apt-get install qemu-user`. Downloads stay in $ARM_ROOT.
set -euo pipefail
cd "$(dirname "$0")/.."

root=${ARM_ROOT:-$PWD/build/aarch64}

if [ ! -e "$root/ready" ]; then
    echo "== Python and the dependencies, for aarch64"
    mkdir -p "$root"/apt/{lists,archives}/partial
    touch "$root/apt/status"
    # With a state folder of its own, apt changes nothing on this system.
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
        -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6
    for package in "$root"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
    [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"
    version=$(readlink "$root/usr/bin/python3")
    python3 -m pip install -q --no-warn-conflicts --target "$root/packages" --only-binary :all: \
        --python-version "${version#python}" --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        . hypothesis mpmath pytest scipy
    rm -r "$root/packages/gpuact"
    touch "$root/ready"
fi

sample=(
    tests/test_accuracy.py tests/test_special_values.py tests/test_softmax.py tests/test_threads.py
    -k "not cuda and (gelu and (float32 or float16) or any_thread_count)"
)
[ $# -gt 0 ] || set -- "${sample[@]}"

echo "== tests"
PYTHONPATH=$root/packages GPUACT_CACHE_DIR=$root/kernels \
    qemu-aarch64 -cpu neoverse-n1 -L "$root" "$root/usr/bin/python3" -m pytest -q -p no:cacheprovider "$@"
