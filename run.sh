#!/usr/bin/env bash
# ./run.sh                         set up .venv, then run the demo
# ./run.sh setup                   only set up .venv
# ./run.sh test [pytest arguments]
# ./run.sh train [mini|mini_gpu|doom|doom_deathmatch|tiny] [--data RECORDINGS | --allow-open-port]
#                                  record, prepare, train all stages and evaluate, in runs/PRESET; resumes
# WC_JAX_BUILD=cpu|cuda12|cuda13|tpu chooses the build of JAX, and WC_JAX_RUNS another folder than runs.
set -eo pipefail
caller="$PWD"
cd "$(dirname "$0")"

fail() {
  echo "error: $1" >&2
  exit 1
}

# Which build of JAX this machine can use: cuda12, tpu or cpu. A newer driver runs CUDA 12 too.
accelerator() {
  if nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null; then
    echo cuda12
  elif [ -e /dev/accel0 ] || { [ -e /dev/vfio/0 ] && grep -qs 0x1ae0 /sys/bus/pci/devices/*/vendor; }; then
    echo tpu
  else
    echo cpu
  fi
}

find_python() {
  for candidate in ${PYTHON:+"$PYTHON"} python3 python3.12 python3.11 python3.13; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  # A TPU VM's image has Python 3.10, so uv fetches a later one.
  local tools="${XDG_CACHE_HOME:-$HOME/.cache}/wc_jax/uv"
  echo "No Python 3.11 or later was found, so uv will fetch one ..." >&2
  python3 -m pip install --disable-pip-version-check --quiet --upgrade --target "$tools" uv >&2 &&
    "$tools/bin/uv" python install --no-bin 3.12 >&2 && "$tools/bin/uv" python find --system 3.12 ||
    fail "no Python 3.11 or later was found or could be fetched; install one, or name it in PYTHON"
}

pip_install() {
  .venv/bin/python -m pip install --disable-pip-version-check --quiet --prefer-binary --constraint constraints.txt "$@"
}

setup() {
  local build="${WC_JAX_BUILD:-$(accelerator)}" extras=dev python stamp
  case "$build" in
    cuda12 | cuda13 | tpu) extras="dev,$build" ;;
    cpu) ;;
    *) fail "WC_JAX_BUILD is $build; set it to cpu, cuda12, cuda13 or tpu" ;;
  esac
  stamp="$build $PWD $(cat pyproject.toml constraints.txt | cksum)"
  [ "$(cat .venv/installed 2>/dev/null)" != "$stamp" ] || return 0
  echo "Installing the $build build into .venv ..."
  if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    python="$(find_python)"
    "$python" -m venv .venv || fail "$python cannot make a virtual environment; install its venv package"
  fi
  pip_install --editable ".[$extras]"
  if [ "$(uname)" = Darwin ] && ! pip_install --only-binary vizdoom vizdoom 2>/dev/null; then
    echo "ViZDoom has no wheel for this macOS, and is left out. Only recording needs it."
  fi
  echo "$stamp" >.venv/installed
}

# The suite runs on a mesh of CPU devices. Where there is an accelerator, its own tests come first.
run_tests() {
  setup
  [ "${WC_JAX_BUILD:-$(accelerator)}" = cpu ] || .venv/bin/python -m pytest --noconftest --quiet tests/accelerator
  exec .venv/bin/python -m pytest --dist=worksteal --numprocesses=auto --maxprocesses=4 "$@"
}

stage() {
  local number="$1" script="$2"
  shift 2
  .venv/bin/python "experiments/$script.py" --config="experiments/configs/stage$number.py:$preset" \
    --config.data="$run/data" --workdir="$run/stage$number" "$@"
}

generate() {
  [ -d "$run/$1" ] || .venv/bin/wc-jax "$1" --model "$model" --data "$recordings" --out "$run/$1" "${clients[@]}"
}

train() {
  preset=doom
  case "$1" in "" | -*) ;; *) preset="$1" && shift ;; esac
  small_latents=(--channels 64 --latent-std 2)
  case "$preset" in
    mini) matches=64 seconds=30 fit=(1500 "${small_latents[@]}") kind=(--deathmatch) decoder=() ;;
    mini_gpu)
      matches=400 seconds=30 kind=(--deathmatch --size 240 320) decoder=()
      fit=(10000 --size 240 320 --recent 12 "${small_latents[@]}")
      ;;
    doom) matches=32 seconds=30 fit=(300) kind=() decoder=(--steps=1200 --rounds=10) ;;
    doom_deathmatch) matches=64 seconds=30 fit=(600) kind=(--deathmatch) decoder=(--steps=1200 --rounds=10) ;;
    tiny) matches=3 seconds=20 fit=(10) kind=() decoder=(--steps=10 --rounds=1) ;;
    *) fail "train knows the presets mini, mini_gpu, doom, doom_deathmatch and tiny, not $preset; docs/training.md has the commands for others" ;;
  esac
  setup
  if [ "$1" = --data ]; then
    [ $# -eq 2 ] || fail "--data takes one folder of recordings, and nothing after it"
    recordings="$(cd "$caller" && cd "$2" 2>/dev/null && pwd)" || fail "--data: $2 is not a folder; name one"
    run="${WC_JAX_RUNS:-runs}/$(basename "$recordings")-$preset"
  else
    run="${WC_JAX_RUNS:-runs}/$preset"
    recordings="$run/recordings"
    .venv/bin/wc-jax record --matches "$matches" --seconds "$seconds" --out "$recordings" "${kind[@]}" "$@"
  fi
  .venv/bin/wc-jax prepare "$recordings" --out "$run/data" --fit-autoencoder "${fit[@]}"
  stage 1 stage1_bidirectional
  stage 2 stage2_player_state --config.init="$run/stage1/model"
  local parent="$run/stage2/model"
  if compgen -G "$recordings/maps/*.glb" >/dev/null; then # Memory blocks need a mesh.
    stage 2s stage2_player_state --config.init="$parent"
    parent="$run/stage2s/model"
  fi
  stage 3 stage3_causal --config.init="$parent"
  stage 4 stage4_distill --config.init="$run/stage3/model" --config.teacher="$parent"
  clients=()
  if grep -q '"depth": true' "$run/data/dataset.json"; then
    .venv/bin/python experiments/train_state_model.py --config="experiments/configs/state_model.py:$preset" \
      --config.data="$run/data" --workdir="$run/state"
    clients=(--state-model "$run/state/model")
  fi
  model="$run/stage4/model"
  if [ ${#decoder[@]} -gt 0 ]; then
    [ -d "$run/model" ] || .venv/bin/python experiments/train_decoder.py "$model" --data "$recordings" \
      --out "$run/model" "${decoder[@]}"
    model="$run/model"
  fi
  generate evaluate
  generate rollout
  echo "Done. Watch $run/rollout/views.mp4; the scores are in $run/evaluate/report.html."
}

command="${1:-demo}"
[ $# -eq 0 ] || shift
case "$command" in
  demo) setup; exec .venv/bin/wc-jax demo "$@" ;;
  setup) setup ;;
  test) run_tests "$@" ;;
  train) train "$@" ;;
  -h | --help) sed -n '2,7s/^# //p' run.sh ;;
  *) fail "there is no command $command; see ./run.sh --help" ;;
esac
