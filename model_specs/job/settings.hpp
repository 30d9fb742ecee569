#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "model_specs/families/model.hpp"
#include "model_specs/job/megatron.hpp"
#include "model_specs/versions/stack.hpp"

namespace memplan {

// How the weights, gradients and optimizer state are split up, under DeepSpeed or FSDP.
struct Sharding {
  static constexpr int kNoDeepSpeed = -1;

  int stage = kNoDeepSpeed;
  bool offloads_optimizer = false;
  bool offloads_parameters = false;
  bool pins_memory = true;
  bool uses_nvme = false;
  int fsdp_version = 0;      // If it is FSDP, `stage` is 3 where it reshards after forward, and else 2.
  bool is_as_given = false;  // FSDP's other settings are the user's, and not those that a plan would write.

  bool operator==(const Sharding&) const = default;
};

enum class Recompute { off, on, offloaded };

// These change what is learned.
enum class Concession { eight_bit_optimizer, lora, four_bit_weights, packing };

// The usual ways to fine-tune.
enum class TuningMethod { full, lora, qlora };

constexpr const char* name_of(TuningMethod method) {
  return method == TuningMethod::full ? "full" : method == TuningMethod::lora ? "lora" : "qlora";
}

// The changes that a plan asks of a trainer. Whatever is empty stays as the user wrote it.
struct Settings {
  struct Devices {
    Count ranks = 1;
    Count nodes = 1;
  };
  struct Batch {
    Count micro_batch = 1;
    Count accumulation = 1;
  };

  std::optional<Devices> devices;
  std::optional<Sharding> sharding;
  std::vector<std::pair<Setting, Count>> zero_sizes;  // of DeepSpeed's buckets, in elements
  // Moves the job to Megatron, if it is not there yet, and turns on these switches of it.
  std::optional<std::vector<Setting>> megatron_switches;
  std::optional<ParallelLayout> layout;
  std::optional<Recompute> recompute;
  std::optional<bool> reenters;  // the kind of checkpointing
  std::optional<Batch> batch;
  std::optional<Count> eval_batch;
  std::optional<Attention> attention;
  bool adds_liger = false;
  std::optional<Concession> concession;
  bool drops_quantization = false;
  std::optional<Count> cutoff;
  Versions versions;
  std::string mended_hazard;  // by its id, if the trainer has an edit for it that changes nothing else
};

// One difference between two sets of documents.
struct Change {
  std::string key;     // of the training config, or a dotted path in the DeepSpeed or accelerate config
  std::string before;  // as JSON; `null` if the key was not there
  std::string after;
  bool is_stock = false;  // A new DeepSpeed config has it, as the stock file of its stage does.
};

}  // namespace memplan
