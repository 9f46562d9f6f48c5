#!/usr/bin/env bash
# All that needs a GPU, with the `python` at hand and no network. docs/cuda.md describes the steps.
#
#     tests/on_gpu.sh [--logs FOLDER] [--emulated] [contract] [sanitizer] [bench] [bench8]
#     tests/on_gpu.sh --wheels PYTHON_VERSION [PACKAGE ...]    # beforehand, with a network
#
# Every step runs whatever became of the last, and is stopped after STEP_SECONDS.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$root/.on_gpu logs=$root/.on_gpu/logs emulated=false steps=() failed=()

# By default, what a machine with PyTorch and Transformers is likely to lack or to have too old.
# It takes the oldest releases allowed, which need the least else.
gather() {
    local version=${1:?give the version of Python on the machine with the GPU, such as 3.12}
    shift
    [ $# -gt 0 ] || set -- llvmlite platformdirs gguf rich typer
    rm -rf "$root/.wheels" && mkdir "$root/.wheels" || return
    python3 - "$root/pyproject.toml" > "$root/.wheels/versions.txt" << 'END' || return
import sys, tomllib
project = tomllib.load(open(sys.argv[1], "rb"))["project"]
lists = project["dependencies"], *project["optional-dependencies"].values()
print(*(name.replace(">=", "==") for names in lists for name in names if "[" not in name), sep="\n")
END
    python3 -m pip download --quiet --no-deps --only-binary :all: --python-version "$version" \
        --platform=manylinux{2014,_2_{24..28}}_x86_64 \
        --constraint "$root/.wheels/versions.txt" --dest "$root/.wheels" "$@" &&
        du -h "$root"/.wheels/*.whl
}

while [ $# -gt 0 ]; do
    case $1 in
        --wheels) gather "${@:2}"; exit ;;
        --logs) logs=$(realpath -m "${2:?give a folder for the logs}"); shift ;;
        --emulated) emulated=true ;;
        contract | sanitizer | bench | bench8) steps+=("$1") ;;
        *) echo "$1 is no step or option; see the top of $0" >&2; exit 2 ;;
    esac
    shift
done
[ ${#steps[@]} -gt 0 ] || steps=(contract sanitizer bench bench8)
mkdir -p "$logs" && cd "$root" || exit

export PYTHONPATH=$root/src:$work/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export TILEMUL_CACHE_DIR=${TILEMUL_CACHE_DIR:-$work/cache}  # a step finds the last one's kernels
export XLA_PYTHON_CLIENT_PREALLOCATE=false                  # or JAX takes most of the card
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1  # a wheel may hide a newer package that has a plugin

# A worker that hangs or crashes is replaced, and the other tests still run.
pytest=(python -m pytest -q -p xdist -n "${WORKERS:-8}" --max-worker-restart 200 --tb short -rfE
    --continue-on-collection-errors -o faulthandler_timeout=240 -o faulthandler_exit_on_timeout=true)
if $emulated; then
    export COMPILE_EMULATED_KERNELS=1
    cards="not hardware" checker=()  # the emulator checks every address itself
    bench=(64x64x64 --peers torch) bench8=("${bench[@]}" --types int8)  # on the CPU
else
    cards="hardware or on_a_gpu" bench=(--suite cuda) bench8=(--suite cuda8)
    # With PyTorch's pool, an access past a tensor's end would still be within an allocation.
    checker=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1
        --target-processes all --report-api-errors no)
fi

limited() { timeout --verbose --signal INT --kill-after 20 "${STEP_SECONDS:-520}" "$@"; }

run_setup() {
    rm -rf "$work/site"
    if compgen -G '.wheels/*.whl'; then
        python -m pip install --quiet --no-index --no-deps --no-compile --target "$work/site" \
            .wheels/*.whl || return
    fi
    python --version
    python -m pip list 2> /dev/null |
        grep -iE '^(cuda|cupy|jax|llvmlite|ml.dtypes|numpy|pytest|torch|transformers|triton|typer)'
    $emulated || nvidia-smi
    python -c "import cuda.bindings.driver, triton, xdist" || return  # or tests would be skipped
    $emulated || python -c "import torch; assert torch.cuda.is_available(), 'PyTorch finds no GPU'"
}
run_contract() {
    limited "${pytest[@]}" tests/gpu/test_cuda.py tests/pytorch/test_torch.py -k "$cards"
}
run_sanitizer() {
    limited "${checker[@]}" "${pytest[@]}" tests/gpu/test_cuda.py \
        -k "($cards) and (strides or tma or older or convolution or topk or scheme or column)"
}
run_bench() { limited python -m tilemul bench "${bench[@]}" --turns 2; }
run_bench8() { limited python -m tilemul bench "${bench8[@]}" --turns 2; }

logged() {
    local start=$SECONDS outcome=passed
    echo "== $1"
    "run_$1" 2>&1 | tee "$logs/$1.log" || { outcome=FAILED; failed+=("$1"); }
    summary+="$1 $outcome in $((SECONDS - start)) s"$'\n'
}

summary=
logged setup
[ ${#failed[@]} -gt 0 ] || for step in "${steps[@]}"; do logged "$step"; done
printf '== The logs are in %s\n%s' "$logs" "$summary"
[ ${#failed[@]} -eq 0 ]
