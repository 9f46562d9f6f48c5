#!/usr/bin/env bash
# Runs the contract tests under QEMU, on Debian 12 for x86-64. It installs what it needs, so it
# wants root the first time; AArch64's Python goes into .venv/emulated/aarch64.
#
#     tests/emulated.sh haswell|aarch64 [arguments for pytest]
set -euo pipefail
cd "$(dirname "$0")/.."
machine=${1:?give haswell or aarch64}
shift
[ $# -gt 0 ] || set -- tests/core tests/ops/test_{products,floats,integers,complex,einsum,topk,fuzz}.py \
    tests/weights/test_quantised.py \
    tests/dispatch/test_{epilogue,memory,out,zero_points}.py
command -v qemu-aarch64-static > /dev/null || { apt-get update && apt-get install -y qemu-user-static; }
[ -x .venv/bin/pytest ] || python3 dev.py test --collect-only > /dev/null

if [ "$machine" = haswell ]; then
    exec qemu-x86_64-static -cpu Haswell .venv/bin/python -m pytest -q --isas avx2 "$@"
fi

root=$PWD/.venv/emulated/aarch64
if [ ! -x "$root/python" ]; then
    mkdir -p "$root"/{lists/partial,debs,system}
    apt=(-oAPT::Architecture=arm64 -oAPT::Architectures=arm64 "-oDir::State::Lists=$root/lists" -oDir::Cache::pkgcache= -oDir::Cache::srcpkgcache=)
    apt-get "${apt[@]}" -qq update
    (cd "$root/debs" && apt-get "${apt[@]}" -qq download python3.11-minimal libpython3.11-{minimal,stdlib} \
        libc6 libstdc++6 libgcc-s1 libexpat1 libffi8 libssl3 libsqlite3-0 libuuid1 libbz2-1.0 liblzma5 zlib1g)
    for package in "$root"/debs/*.deb; do dpkg -x "$package" "$root/system"; done
    .venv/bin/pip install -q --target "$root/site" --python-version 3.11 --only-binary :all: \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
        numpy 'llvmlite==0.50.*' ml_dtypes platformdirs psutil rich threadpoolctl hypothesis pytest gguf safetensors
    # With SVE on, NumPy's own matmul gives NaN. -0 makes this script the child processes' Python.
    cat > "$root/python" << END
#!/bin/sh
export PYTHONHOME="$root/system/usr" OPENBLAS_NUM_THREADS=1
exec qemu-aarch64-static -L "$root/system" -cpu max,sve=off,sme=off,pauth=off -0 "\$0" "$root/system/usr/bin/python3.11" "\$@"
END
    chmod +x "$root/python"
fi
export PYTHONPATH=$root/site:$PWD/src
exec "$root/python" -m pytest -q --isas "${ISAS:-neon,neon_dot,neon_i8mm}" "$@"
