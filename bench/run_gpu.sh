#!/usr/bin/env bash
# Builds, checks, times and tests on a GPU machine, with no network. See docs/gpu.md.
#
#   bench/run_gpu.sh [STEP ...]    by default, all steps
#
# The most valuable facts come first and are printed at once, so a run that is cut short still has them.
# PYTHON names the interpreter, OUT the folder for the logs, and LIMIT the seconds for everything.
set -uo pipefail
cd "$(dirname "$0")/.." || exit 2

python=${PYTHON:-python3}
out=${OUT:-build/gpu}
limit=${LIMIT:-580}
all_steps="build compile check headline nccl test sanitize bench"
steps=" ${*:-$all_steps} "
for name in $steps; do
  if [[ " $all_steps " != *" $name "* ]]; then
    echo "unknown step '$name': expected some of $all_steps" >&2
    exit 2
  fi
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

# seconds_for PERCENT LATER_STEP...: what a step may take. It leaves that share of the limit to the later
# steps, if any of them is wanted, so that one step which hangs does not cost the others.
seconds_for() {
  local share=$1 kept=0 name
  shift
  for name in "$@"; do
    if wanted "$name"; then kept=$((limit * share / 100)); fi
  done
  echo $((limit - kept - SECONDS))
}

# step NAME SECONDS COMMAND...: log a command, and stop it after that time.
step() {
  local name=$1 left=$2 start=$SECONDS status=124 verdict
  shift 2
  : > "$out/$name.log"
  if ((left > 0)); then
    # An interrupt makes pytest print what it has measured.
    timeout --signal=INT --kill-after=8 "$left" "$@" > "$out/$name.log" 2>&1
    status=$?
  fi
  case $status in
    0) verdict=passed ;;
    124 | 137) verdict="FAILED: out of time" ;;
    *) verdict="FAILED: status $status" ;;
  esac
  printf '%-20s %4d s  %s\n' "$name" $((SECONDS - start)) "$verdict" | tee -a "$out/summary.txt"
  if ((status != 0)); then tail -n 25 "$out/$name.log"; fi
  return $status
}

# benchmark NAME SECONDS KEYWORDS: these have the machine alone.
benchmark() {
  step "$1" "$2" "$python" -m pytest -q bench/test_gpu*.py -k "$3" \
    --benchmark-only --benchmark-json "$out/$1.json"
  sed -n '/= ratios/,$p' "$out/$1.log"
}

required=(--require cpu --require triton)
if [[ $nvcc ]]; then
  required+=(--require cuda)
  export HAFRAME_FAST_REQUIRE_CUDA=1
else
  echo "no nvcc: the CUDA C++ back end is left out" | tee -a "$out/summary.txt"
fi

# After a failure the other steps still run, since they tell about the back ends that remain.
left=$(seconds_for 72 check headline nccl test sanitize bench)
if wanted build; then
  step build "$left" env HAFRAME_FAST_REQUIRE_CPU=1 TORCH_CUDA_ARCH_LIST="$architecture" MAX_JOBS="$(nproc)" \
    "$python" setup.py build_ext --inplace --force &
fi
if wanted compile; then # into Triton's cache, where all later steps find the binaries
  step compile "$left" "$python" -m tests.triton_kernels.compile_kernels "${architecture/./}" &
fi
wait

if wanted check; then
  step check "$(seconds_for 60 headline nccl test sanitize bench)" \
    "$python" -m haframe_fast check "${required[@]}" && cat "$out/check.log"
fi
if wanted headline; then benchmark headline "$(seconds_for 40 nccl test sanitize bench)" headline; fi

left=$(seconds_for 18 bench)
if wanted nccl; then step nccl "$left" "$python" -m pytest -q -m gpu tests/gpu/test_one_rank.py & fi
if wanted test; then
  step test "$left" "$python" -m pytest -q -n "$((($(nproc) * 3 + 3) / 4))" --dist worksteal \
    tests/gpu tests/contract tests/triton_kernels tests/drawn tests/frame/test_eigen.py tests/layer/test_loss.py \
    --ignore tests/gpu/test_one_rank.py --ignore tests/triton_kernels/test_compile.py &
fi
if wanted sanitize; then
  if sanitizer=$(command -v compute-sanitizer || command -v "${CUDA_HOME:-/usr/local/cuda}/bin/compute-sanitizer"); then
    for tool in memcheck racecheck synccheck; do
      # Without PyTorch's caching allocator, each tensor has bounds of its own.
      step "sanitize-$tool" "$left" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 OMP_NUM_THREADS=1 \
        "$sanitizer" --tool $tool --error-exitcode 9 "$python" -m haframe_fast check &
    done
  else
    echo "no compute-sanitizer: that step is left out" | tee -a "$out/summary.txt"
  fi
fi
wait

if wanted bench; then benchmark bench $((limit - SECONDS - 8)) "not headline"; fi

printf '\nlogs are in %s\n' "$out"
cat "$out/summary.txt"
! grep -q FAILED "$out/summary.txt"
