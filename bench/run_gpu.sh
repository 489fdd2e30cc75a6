#!/usr/bin/env bash
# Builds, checks, tests, sanitizes and benchmarks on a GPU machine, with no network. See docs/gpu.md.
#
#   bench/run_gpu.sh [STEP ...]    steps: build check test sanitize bench (by default, all)
#
# PYTHON names the interpreter, OUT the folder for the logs, and LIMIT the seconds for everything.
set -uo pipefail
cd "$(dirname "$0")/.." || exit 2

python=${PYTHON:-python3}
out=${OUT:-build/gpu}
limit=${LIMIT:-580}
steps=" ${*:-build check test sanitize bench} "
for name in $steps; do
  case $name in
    build | check | test | sanitize | bench) ;;
    *) echo "unknown step '$name': expected build, check, test, sanitize or bench" >&2; exit 2 ;;
  esac
done
export PYTHONUNBUFFERED=1
unset TRITON_INTERPRET

if ! architecture=$("$python" -c 'import torch; print("%d.%d" % torch.cuda.get_device_capability())' 2>/dev/null); then
  echo "$python has no PyTorch that sees a CUDA device; set PYTHON to one that does" >&2
  exit 2
fi
mkdir -p "$out" && : > "$out/summary.txt" || exit 2
nvcc=$("$python" -c 'import cuda_build; print(cuda_build.find_nvcc() or "")' 2>/dev/null)

wanted() { [[ $steps == *" $1 "* ]]; }

# step NAME DEADLINE COMMAND...: log a command, and stop it DEADLINE seconds after the script's start.
step() {
  local name=$1 left=$(($2 - SECONDS)) start=$SECONDS status=124 verdict
  shift 2
  if ((left > 0)); then
    timeout --kill-after=5 "$left" "$@" > "$out/$name.log" 2>&1
    status=$?
  fi
  case $status in
    0) verdict=passed ;;
    124 | 137) verdict="FAILED: out of time" ;;
    *) verdict="FAILED: status $status" ;;
  esac
  printf '%-20s %4d s  %s\n' "$name" $((SECONDS - start)) "$verdict" | tee -a "$out/summary.txt"
  if ((status != 0)) && [[ -f $out/$name.log ]]; then tail -n 25 "$out/$name.log"; fi
  return $status
}

required=(--require cpu --require triton)
if [[ $nvcc ]]; then
  required+=(--require cuda)
  export HAFRAME_FAST_REQUIRE_CUDA=1
else
  echo "no nvcc: the CUDA C++ back end is left out" | tee -a "$out/summary.txt"
fi

# After a failed build the other steps still run, since they tell about the back ends that remain.
if wanted build; then
  step build "$limit" env HAFRAME_FAST_REQUIRE_CPU=1 TORCH_CUDA_ARCH_LIST="$architecture" MAX_JOBS="$(nproc)" \
    "$python" setup.py build_ext --inplace --force
fi

# These run side by side. The benchmarks then have the machine alone, for at least 35% of the time.
deadline=$limit
if wanted bench; then deadline=$((limit * 65 / 100)); fi
if wanted test; then
  step test $deadline "$python" -m pytest -q -n "$((($(nproc) * 3 + 3) / 4))" --dist worksteal \
    tests/gpu tests/contract tests/triton_kernels tests/frame/test_eigen.py tests/layer/test_loss.py \
    --ignore tests/triton_kernels/test_compile.py &
fi
if wanted check; then
  step check $deadline "$python" -m haframe_fast check "${required[@]}" && cat "$out/check.log"
fi
if wanted sanitize; then
  if sanitizer=$(command -v compute-sanitizer || command -v "${CUDA_HOME:-/usr/local/cuda}/bin/compute-sanitizer"); then
    for tool in memcheck racecheck synccheck; do
      # Without PyTorch's caching allocator, each tensor has bounds of its own.
      step "sanitize-$tool" $deadline env PYTORCH_NO_CUDA_MEMORY_CACHING=1 OMP_NUM_THREADS=1 \
        "$sanitizer" --tool $tool --error-exitcode 9 "$python" -m haframe_fast check &
    done
  else
    echo "no compute-sanitizer: that step is left out" | tee -a "$out/summary.txt"
  fi
fi
wait

if wanted bench; then
  # An interrupt shortly before the limit makes pytest print the table of what it has measured.
  step bench "$limit" timeout --signal=INT "$((limit - SECONDS > 11 ? limit - SECONDS - 10 : 1))" \
    "$python" -m pytest -q bench/test_gpu.py --benchmark-only --benchmark-json "$out/bench.json"
  sed -n '/= ratios/,$p' "$out/bench.log"
fi

printf '\nlogs are in %s\n' "$out"
cat "$out/summary.txt"
! grep -q FAILED "$out/summary.txt"
