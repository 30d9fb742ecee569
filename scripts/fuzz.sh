#!/bin/sh
# Fuzzes the parsers of arguments, and then those of logs and lengths, each for $1 seconds, in an empty folder.
set -eu
cd "$(dirname "$0")/.."
root=$PWD
scripts/install-packages.sh clang libclang-rt-dev
sanitizers="-fsanitize=address,undefined -fno-sanitize-recover=all"
CXX=clang++ cmake -S . -B build-fuzz -G Ninja -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O1 $sanitizers -fsanitize=fuzzer-no-link"
cmake --build build-fuzz --target memplan_trainers
cd build-fuzz
libraries="trainers/libmemplan_trainers.a model_specs/libmemplan_model_specs.a support/libmemplan_support.a -lfmt -lyaml-cpp"
# shellcheck disable=SC2086
clang++ -std=c++20 -O1 $sanitizers -fsanitize=fuzzer -I "$root" "$root/tests/fuzz/arguments.cpp" \
  $libraries -o fuzz_arguments
# shellcheck disable=SC2086
clang++ -std=c++20 -O1 $sanitizers -fsanitize=fuzzer -I "$root" "$root/tests/fuzz/streams.cpp" \
  "$root"/planner/diagnosis/log_facts.cpp "$root"/planner/diagnosis/squeezer.cpp "$root"/planner/diagnosis/allocator_message.cpp \
  "$root"/planner/diagnosis/from_log.cpp $libraries -o fuzz_streams
mkdir -p corpus streams empty
cp "$root"/tests/data/*.log streams
printf '7\n{"chosen": 900, "rejected": 8, "images": [[99, 70]], "videos": [[64, 64, 4]], "split": "eval"}' >streams/lengths
printf 'torch=2.6.0+cu124\nNNODES=2\ntorchrun\n--nproc_per_node=2\ntrain.py\n--bf16\n--cutoff_len\n64\n--lora_target\na\nb' >corpus/flags
printf '\nPYTORCH_ALLOC_CONF=max_split_size_mb:64\ntrain\nlora_rank=4\ndeepspeed={zero_optimization: {stage: 3}}' >corpus/overrides
printf '\ndeepspeed --include h:0,1 a.py --stage "dpo" --no_bf16' >corpus/quoted
# shellcheck disable=SC2016
printf '\nf() { local a=(1 "$2"); [[ $1 == x* ]] && n=$((${#a[@]} * 8)); }; for i in x {1..2}; do f $i; done; case $n in 1*) trl sft --max_length ${n:-8};; esac' >corpus/script
cd empty
../fuzz_arguments ../corpus -max_total_time="${1:-300}" -max_len=512 -timeout=2 -artifact_prefix=../
../fuzz_streams ../streams -max_total_time="${1:-300}" -max_len=2048 -timeout=2 -artifact_prefix=../
