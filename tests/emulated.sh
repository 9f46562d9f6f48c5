#!/usr/bin/env bash
# Runs the contract tests on Debian 12 for x86-64: under QEMU, or on Windows' Python under Wine. It
# installs what it needs, so it wants root the first time, and for Windows micromamba on the PATH.
# The other machines' Pythons go into .venv/emulated.
#
#     tests/emulated.sh haswell|aarch64|windows [arguments for pytest]
set -euo pipefail
cd "$(dirname "$0")/.."
machine=${1:?give haswell, aarch64 or windows}
shift
root=$PWD/.venv/emulated/$machine
packages=(numpy 'llvmlite==0.50.*' ml_dtypes opt_einsum platformdirs psutil rich threadpoolctl typer
    'dask[array]' gguf hypothesis matplotlib pytest safetensors)
contract=(tests/core tests/graph tests/ops/test_{products,floats,integers,complex,einsum,topk,search,attention,fuzz}.py
    tests/weights/test_quantised.py tests/dispatch/test_{epilogue,memory,out,zero_points}.py)

need() { # a program, and Debian's packages for it
    command -v "$1" > /dev/null || { apt-get update && apt-get install -y --no-install-recommends "${@:2}"; }
}

install() { # into a folder, for another Python
    .venv/bin/pip install -q --only-binary :all: --no-compile --no-warn-conflicts --target "$@"
}

set_up_haswell() {
    need qemu-x86_64-static qemu-user-static >&2
    cat << END
export PYTHONPATH="$PWD/src"
exec qemu-x86_64-static -cpu Haswell,-pcid,-x2apic,-tsc-deadline,-hle,-invpcid,-rtm "$PWD/.venv/bin/python" "\$@"
END
}

set_up_aarch64() {
    {
        need qemu-aarch64-static qemu-user-static
        mkdir -p "$root"/{lists/partial,debs,system}
        apt=(-oAPT::Architecture=arm64 -oAPT::Architectures=arm64 "-oDir::State::Lists=$root/lists" -oDir::Cache::pkgcache= -oDir::Cache::srcpkgcache=)
        apt-get "${apt[@]}" -qq update
        (cd "$root/debs" && apt-get "${apt[@]}" -qq download python3.11-minimal libpython3.11-{minimal,stdlib} \
            libc6 libstdc++6 libgcc-s1 libexpat1 libffi8 libssl3 libsqlite3-0 libuuid1 libbz2-1.0 liblzma5 zlib1g)
        for package in "$root"/debs/*.deb; do dpkg -x "$package" "$root/system"; done
        install "$root/site" --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "${packages[@]}"
    } >&2
    # With SVE on, NumPy's own matmul gives NaN. -0 makes this script the child processes' Python.
    cat << END
export PYTHONHOME="$root/system/usr" PYTHONPATH="$root/site:$PWD/src" OPENBLAS_NUM_THREADS=1
exec qemu-aarch64-static -L "$root/system" -cpu max,sve=off,sme=off,pauth=off -0 "\$0" "$root/system/usr/bin/python3.11" "\$@"
END
}

set_up_windows() {
    {
        need wine wine wine64
        micromamba create -y -q -p "$root/system" --platform win-64 -c conda-forge python=3.12
        # pip reads markers for the machine that it runs on: it would leave colorama out, and add CUDA.
        site=("$root/system/Lib/site-packages" --python-version 3.12 --platform win_amd64)
        install "${site[@]}" "${packages[@]}" colorama filelock jinja2 networkx onnx onnxruntime setuptools sympy
        install "${site[@]}" --no-deps torch==2.13.0 . # for its entry points
        rm "$root/system/DLLs/_wmi.pyd" # which does not work under Wine
        WINEPREFIX=$root/wine WINEDEBUG=-all wine winecfg -v win10
        # safetensors takes random bytes from a library that Wine 8 lacks. This one passes the call on.
        need x86_64-w64-mingw32-ld binutils-mingw-w64-x86-64
        printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > "$root/random.def"
        x86_64-w64-mingw32-ld --shared -e 0 "$root/random.def" -o "$root/system/bcryptprimitives.dll"
    } >&2
    # NumPy needs functions that Wine's own C library lacks, and PyTorch's affinity others.
    cat << END
export PYTHONPATH="Z:$PWD/src" WINEPREFIX="$root/wine" WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n;winedbg.exe=d" KMP_AFFINITY=disabled
exec wine "$root/system/python.exe" "\$@"
END
}

case $machine in
    haswell) isas=avx2 ;;
    aarch64) isas=neon,neon_dot,neon_i8mm contract+=(tests/cpu/test_systems.py) ;;
    windows) # PyTorch's own error for an integer divided by 0 crashes Wine 8.
        isas=generic,avx2,avx512_vnni
        contract+=(tests/{cli,cpu,files,jit} tests/pytorch/test_compiled_operators.py tests/sessions/test_onnx_sessions.py -k 'not (dividing and raises)') ;;
    *) echo "give haswell, aarch64 or windows, not $machine" >&2 && exit 2 ;;
esac
[ $# -gt 0 ] || set -- "${contract[@]}"
[ -x .venv/bin/pytest ] || python3 dev.py test --collect-only > /dev/null
if [ ! -x "$root/python" ]; then
    rm -rf "$root" && mkdir -p "$root"
    { echo '#!/bin/sh' && "set_up_$machine"; } > "$root/python"
    chmod +x "$root/python"
fi
# Under Wine, Python can only start if its streams are pipes or a terminal.
: | "$root/python" -m pytest -q --isas "${ISAS:-$isas}" "$@" 2>&1 | cat
