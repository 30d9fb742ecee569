#pragma once

namespace memplan {

// What `--help` prints after the options.

inline constexpr const char* kProgramHelp = R"(Start with the question that you have:
  Can I fine-tune this model here?   memplan explore Qwen/Qwen3-8B --device rtx-4090
  Will my job fit?                   memplan check train.yaml --device a100-80gb --devices 8
  Which settings make it fit?        memplan plan train.yaml --device a100-80gb --devices 8 --out planned
  Which hardware should I get?       memplan compare train.yaml --total-tokens 2e9 --price h200=3.5
  Why did my run die?                memplan diagnose train.log --config train.yaml

`memplan COMMAND --help` gives each command's options and more examples.)";

inline constexpr const char* kExploreHelp = R"(Examples:
  memplan explore Qwen/Qwen3-8B
  memplan explore Qwen/Qwen3-32B --device a100-80gb --devices 8 --host-memory 1000
  memplan explore Qwen/Qwen3-8B cutoff_len=8192 --device rtx-4090 --method qlora --out starter
  memplan explore Qwen/Qwen3-8B --trainer trl --device l40s

Exit status: 0 if a method fits, 1 if none does, 2 for bad input.)";

inline constexpr const char* kCheckHelp = R"(Examples:
  memplan check train.yaml --device a100-80gb --devices 8
  memplan check train.yaml cutoff_len=8192 --device rtx-4090 --html step.html
  memplan check train.yaml --device l40s --devices 3 --lengths lengths.txt
  memplan check train.sh --device h200
  memplan check --device h200 -- llamafactory-cli train --stage sft --model_name_or_path Qwen/Qwen3-8B

Exit status: 0 if the job fits, even tightly; 1 if it does not fit or would crash; 2 for bad input.)";

inline constexpr const char* kPlanHelp = R"(Examples:
  memplan plan train.yaml --device ascend-910b3 --devices 8 --host-memory 1500 --out planned
  memplan plan train.yaml --device l40s --devices 4 --goal length --keep deepspeed
  memplan plan train.yaml --device rtx-4090 --allow lora,quantization
  memplan plan train.yaml --device h200 --lengths lengths.txt --allow packing

Exit status: 0 if a plan fits, 1 if none does, 2 for bad input.)";

inline constexpr const char* kCompareHelp = R"(Examples:
  memplan compare train.yaml
  memplan compare train.yaml --device h200,l40s --total-tokens 2e9 --price h200=3.5 --price l40s=0.9
  memplan compare train.yaml --device h200 --devices 8,16,32 --network 50 --total-tokens 2e9 --deadline 24 --html options.html

Exit status: 0 if the job fits on one of the options, 1 if it fits on none, 2 for bad input.)";

inline constexpr const char* kDiagnoseHelp = R"(Examples:
  memplan diagnose train.log
  memplan diagnose train.log --config train.yaml --devices 3

Exit status: 0 if the cause was found, 1 if it was not, 2 for bad input.)";

inline constexpr const char* kModelsHelp = R"(Examples:
  memplan models
  memplan models --json

For a model that is not listed, name its folder or its id on the Hub.)";

inline constexpr const char* kDevicesHelp = R"(Examples:
  memplan devices
  memplan devices --json

For a device that is not listed, give --device a YAML file such as {like: a100-80gb, memory_gib: 94}.)";

}  // namespace memplan
