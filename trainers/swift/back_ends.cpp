#include "trainers/swift/back_ends.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <numeric>

#include "model_specs/job/request.hpp"
#include "trainers/common/deepspeed.hpp"
#include "trainers/common/fsdp.hpp"
#include "trainers/common/scenario.hpp"
#include "trainers/common/training_arguments.hpp"
#include "trainers/swift/defaults.hpp"
#include "trainers/swift/releases.hpp"

namespace memplan::swift {
namespace {

// arguments/sft_args.py, _init_fsdp, sets the variables that accelerate's launcher would set for such a config.
Document as_accelerate_config(const Document& file, const Behaviour& behaviour) {
  const Fields fields(file);
  const std::string options = fields.text("fsdp", "full_shard auto_wrap");
  const auto has_option = [&](const char* word) { return options.find(word) != std::string::npos; };
  const Fields given = fields.section("fsdp_config");
  if (given.is_active("activation_cpu_offload")) {
    given.fail("activation_cpu_offload", "ms-swift's offloading of activations is not modelled");
  }
  if (given.count("fsdp_version", 2, {1, 2}) == 1) {
    given.fail("fsdp_version", "FSDP 1 in this file is not modelled; name it in a config for `accelerate launch`");
  }
  Json section = file.root().value("fsdp_config", Json::object());
  section["fsdp_version"] = 2;
  section["reshard_after_forward"] = reshards_by_trainer(given, behaviour);
  section["cpu_ram_efficient_loading"] = true;
  section["offload_params"] = has_option("offload");
  section.emplace("auto_wrap_policy", has_option("auto_wrap") ? "TRANSFORMER_BASED_WRAP" : "NO_WRAP");
  return {{{"distributed_type", "FSDP"}, {"fsdp_config", section}}, file.source()};
}

// sequence_parallel/sequence_parallel.py, _init_device_mesh: Ulysses as far as the heads divide, and a ring for the
// rest.
SequenceParallel read_sequence_parallel(const Sources& sources, const Job& job) {
  constexpr const char* kKey = "sequence_parallel_size";
  const Fields train(sources.train);
  const Count size = train.count(kKey, 1, {1, kMostRanks});
  if (size == 1) return {};
  const ModelSpec& model = *sources.model;
  if (!Release(sources.stack).has_ring_attention()) train.fail(kKey, "it is modelled from ms-swift 3.9 on");
  if (sources.hardware.ranks % size != 0) {
    train.fail(kKey, fmt::format("the job's {} ranks do not divide into such groups", sources.hardware.ranks));
  }
  if (job.is<Kto>() || job.is<RewardModelling>()) train.fail(kKey, "of `swift rlhf`, only DPO takes it");
  if (model.vision || model.delta_rule() != nullptr || model.uses_remote_code || train.has("num_labels")) {
    train.fail(kKey, "not modelled with a vision tower, linear attention, remote code or a classifier");
  }
  const Count head_ranks = std::gcd(model.attention()->kv_heads, size);
  if (head_ranks < size && !job.is_padding_free) {
    train.fail(kKey, "this model has too few key-value heads, and ms-swift's ring attention needs padding_free: true");
  }
  return {.head_ranks = head_ranks, .ring_ranks = size / head_ranks};
}

}  // namespace

// config/zero*.json, as far as memory depends on them.
std::optional<Document> stock_zero(const std::string& name, const Stack& stack) {
  constexpr std::array<std::string_view, 6> kNames = {"zero0", "zero1",         "zero2",
                                                      "zero3", "zero2_offload", "zero3_offload"};
  constexpr Count kBucket = 200'000'000;
  if (std::ranges::count(kNames, name) == 0) return std::nullopt;
  const int stage = name[4] - '0';
  Json config = stock_deepspeed(stage, name.ends_with("offload")).root();
  Json& zero = config["zero_optimization"];
  zero["overlap_comm"] = Release(stack).overlaps_communication();
  if (stage < 3) zero.update({{"allgather_bucket_size", kBucket}, {"reduce_bucket_size", kBucket}});
  zero.erase("round_robin_gradients");
  return Document(config, name);
}

std::optional<Document> find_fsdp_file(const Sources& sources, const ConfigFolder& folder) {
  const Fields train(sources.train);
  if (!train.is_active("fsdp")) return std::nullopt;
  const bool is_stock = !train.is_section("fsdp") && train.text("fsdp") == "fsdp2";
  const Release release(sources.stack);
  if (is_stock && !release.since({3, 12, 2})) train.fail("fsdp", "up to 3.12.1, ms-swift's package has no such config");
  if (!release.reads_fsdp_file()) return std::nullopt;
  if (!is_stock) return folder.find_section(train, "fsdp");
  // config/fsdp2.json.
  const Json section = {
      {"state_dict_type", "SHARDED_STATE_DICT"}, {"activation_checkpointing", true}, {"reshard_after_forward", true}};
  return Document({{"fsdp_config", section}}, "fsdp2");
}

bool is_distributed(const Sources& sources) {
  return sources.hardware.ranks > 1 || sources.launch.launcher > Launcher::python;
}

void read_back_ends(Sources sources, Scenario& scenario) {
  Job& job = scenario.job;
  const bool has_file = Fields(sources.train).is_active("fsdp") && sources.others.contains(kFsdpFile);
  if (has_file) {
    sources.accelerate = as_accelerate_config(sources.others.at(kFsdpFile), sources.stack.behaviour);
    sources.train.erase("fsdp");
  }
  const Fields train(sources.train);
  job.sequence = read_sequence_parallel(sources, job);
  // transformers/trainer.py, Trainer._wrap_model, cannot see that a PEFT model is checkpointed.
  job.parallelism = read_ddp(train, job.tuning == Tuning::lora || !job.checkpoints);
  read_deepspeed_or_fsdp(sources, scenario);
  // arguments/sft_args.py, _check_fsdp2_compatibility.
  if (has_file && job.fsdp()->checkpoints != Fsdp::Checkpoints::none) job.checkpoints = false;
  if (has_file && !job.fsdp()->saves_whole && train.flag("save_only_model")) {
    train.fail("save_only_model", "ms-swift refuses it with FSDP's SHARDED_STATE_DICT");
  }

  const bool is_ddp = job.data_parallel() != nullptr && is_distributed(sources);
  const bool reenters = asks_for_reentry(train).value_or(!is_ddp || !Release(sources.stack).avoids_reentry_under_ddp());
  job.checkpointing = reenters ? Checkpointing::reentrant : Checkpointing::non_reentrant;
}

}  // namespace memplan::swift
