#!/usr/bin/env bash
# Installs the stacks that the tracer runs, for the trainers that are named: those of stacks/, or LLaMA-Factory if none is.
# PyTorch and torchvision come from conda-forge, whose CPU builds match.
set -euo pipefail
prefix=${MEMPLAN_STACK:-$HOME/.cache/memplan-stack}
here=$(dirname "$0")
export DS_ACCELERATOR=cpu FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE

install() { "$prefix/bin/pip" install --quiet --no-deps --root-user-action ignore "$@"; }
stamp_of() { echo "$prefix/installed-$(cat "$@" | cksum | cut -d' ' -f1)"; }

# Libraries that change a job merely by being there. Each is put on the path of the jobs that ask for it.
optional() { rm -rf "${prefix:?}/optional/$1"; install --target "$prefix/optional/$1" "${@:2}"; }

install_environment() {
  command -v micromamba >/dev/null || { echo "error: the stack needs micromamba on the PATH" >&2; exit 1; }
  [ -x "$prefix/bin/python" ] || micromamba create -y -q -p "$prefix" -c conda-forge python=3.12 pytorch-cpu=2.13 \
    'torchvision=0.28=cpu*' transformers=5.2.0 peft=0.18.1 accelerate=1.10 datasets pyyaml psutil pydantic py-cpuinfo \
    msgpack-python einops ninja omegaconf pillow sentencepiece tiktoken pandas scipy matplotlib-base fire pip setuptools
  install --no-build-isolation hjson trl==0.24.0 deepspeed==0.18.4 flash-attn==2.8.3
  install llamafactory==0.9.5
  install rich==14.2.0 markdown-it-py==4.0.0 mdurl==0.1.2 pygments==2.19.2 tyro==0.8.14 docstring-parser==0.17.0 shtab==1.7.2  # for older TRL
  optional triton triton==3.6.0
  optional flash-linear-attention fla-core==0.5.0 flash-linear-attention==0.5.0
  optional bitsandbytes bitsandbytes==0.49.2
  optional galore-torch galore-torch==1.0 apollo-torch==1.0.3  # Both are on the path of a job that uses either.
}

install_stacks() {
  grep -Ev '^(#|name)' "$1" | while IFS=$'\t' read -r name packages liger; do
    optional "liger-kernel-$liger" "liger-kernel==$liger"
    [ "$name" = 5.2 ] && continue
    rm -rf "$prefix/overlays/$name"
    # shellcheck disable=SC2086
    install --no-build-isolation --target "$prefix/overlays/$name" $packages
  done
}

[ -e "$(stamp_of "$0")" ] || { install_environment; touch "$(stamp_of "$0")"; }
for trainer in "${@:-llamafactory}"; do
  table=$here/stacks/$trainer.tsv
  [ -e "$table" ] || { echo "error: $trainer is not a trainer in $here/stacks" >&2; exit 1; }
  [ -e "$(stamp_of "$0" "$table")" ] || { install_stacks "$table"; touch "$(stamp_of "$0" "$table")"; }
done
