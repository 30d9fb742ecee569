#include "trainers/common/deepspeed.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "support/text.hpp"
#include "trainers/common/keys.hpp"

namespace memplan {
namespace {

constexpr Count kBillion = 1'000'000'000;
constexpr Count kDefaultPrefetch = 50'000'000;
constexpr Count kDefaultPersistence = 100'000;
constexpr Range kElements{0, Count{1} << 62};

// DeepSpeed takes the stage-3 settings with or without their prefix.
std::string stage3_key(const Fields& zero, const std::string& key) { return zero.has(key) ? key : "stage3_" + key; }

Offload read_offload(const Fields& zero, const std::string& key, const std::string& old_switch,
                     const Behaviour& behaviour) {
  const Fields section = zero.section(key);
  const std::string device = section.choice("device", {"none", "cpu", "nvme"});
  Offload offload;
  if (device == "cpu" || zero.flag(old_switch)) offload.target = Offload::Target::cpu;
  if (device == "nvme") offload.target = Offload::Target::nvme;
  if (!offload) return offload;
  if (section.number("ratio", 1, 0, 1) < 1) section.fail("ratio", "partial offload is not modelled");
  if (offload.to_nvme() && !section.has("nvme_path")) section.fail("nvme_path", "missing; name a folder on the drive");
  offload.pins_memory = section.flag("pin_memory", behaviour.offload_pins_by_default);
  offload.buffer_count = section.count("buffer_count", key == "offload_param" ? 5 : 4, {1, 1024});
  offload.buffer_size = section.count("buffer_size", kBillion / 10, {1, 1000 * kBillion});
  offload.max_in_cpu = section.count("max_in_cpu", kBillion, kElements);
  return offload;
}

void read_offloads(const Fields& zero, const Behaviour& behaviour, DeepSpeed& config, Warnings& warnings) {
  config.optimizer_offload = read_offload(zero, "offload_optimizer", "cpu_offload", behaviour);
  config.parameter_offload = read_offload(zero, "offload_param", "cpu_offload_param", behaviour);
  if (config.stage == 0 && config.optimizer_offload) zero.fail("offload_optimizer", "needs stage 1, 2 or 3");
  if (config.stage == 3) return;
  if (config.optimizer_offload.to_nvme()) zero.fail("offload_optimizer", "NVMe needs stage 3; use cpu, or stage 3");
  if (config.parameter_offload) {
    warnings.push_back({"offload_param_inactive", "offload_param does nothing below ZeRO stage 3"});
    config.parameter_offload = {};
  }
}

void read_sizes(const Fields& zero, Count hidden_size, DeepSpeed& config) {
  const auto size = [&](const std::string& key, Count fallback) { return zero.count(key, fallback, kElements); };
  const auto size_or_auto = [&](const std::string& key, Count fallback, Count automatic) {
    return zero.is_auto(key) ? automatic : size(key, fallback);
  };
  const Count square = hidden_size * hidden_size;
  config.reduce_bucket = size_or_auto("reduce_bucket_size", kBillion / 2, square);
  if (config.reduce_bucket == 0 || config.reduce_bucket > 1000 * kBillion) {
    zero.fail("reduce_bucket_size", "write a number from 1 to 1e12");
  }
  if (config.stage < 3) return;
  config.sub_group = size("sub_group_size", kBillion);
  const auto prefetch_bucket = [&](Count automatic) {
    return size_or_auto(stage3_key(zero, "prefetch_bucket_size"), kDefaultPrefetch, automatic);
  };
  const auto persistence = [&](Count automatic) {
    return size_or_auto(stage3_key(zero, "param_persistence_threshold"), kDefaultPersistence, automatic);
  };
  config.prefetch_bucket = prefetch_bucket(square * 9 / 10);
  config.persistence_threshold = persistence(10 * hidden_size);
  config.reference_prefetch_bucket = prefetch_bucket(kDefaultPrefetch);
  config.reference_persistence_threshold = persistence(kDefaultPersistence);
  config.model_persistence_threshold = size(stage3_key(zero, "model_persistence_threshold"), kElements.most);
  config.max_live = size(stage3_key(zero, "max_live_parameters"), kBillion);
  config.max_reuse_distance = size(stage3_key(zero, "max_reuse_distance"), kBillion);
}

// transformers stops where a value that is not `auto` differs from the Trainer's.
void check_agreement(const Fields& top, const Job& job, Count ranks) {
  const auto expect = [&](const std::string& key, Count value, const std::string& meaning) {
    if (!top.has(key) || top.is_auto(key) || parse_number(top.text(key)) == static_cast<double>(value)) return;
    top.fail(key, fmt::format("differs from {}, which is {}; write \"auto\"", meaning, value));
  };
  expect("train_micro_batch_size_per_gpu", job.batch, "per_device_train_batch_size");
  expect("gradient_accumulation_steps", job.accumulation, "the Trainer's");
  expect("train_batch_size", job.batch * job.accumulation * ranks, "batch size × accumulation × devices");

  for (const DType dtype : {DType::bf16, DType::fp16}) {
    const std::string name = dtype == DType::bf16 ? "bf16" : "fp16";
    const Fields section = top.section(name);
    const bool wanted = job.half_precision == dtype;
    // accelerate adds a missing section, but only after ZeRO-3 has built the model.
    if (!top.has(name) && top.section("zero_optimization").count("stage", 0, {0, 3}) < 3) continue;
    if (section.is_auto("enabled") || section.flag("enabled") == wanted) continue;
    section.fail("enabled", fmt::format("the training config has it {}; write \"auto\"", wanted ? "on" : "off"));
  }
}

Count read_tensor_ranks(const Fields& section, const ModelSpec& model, Count ranks) {
  for (const std::string& key : section.keys()) {
    if (key != "autotp_size" && section.is_active(key)) section.fail(key, "this setting is not modelled");
  }
  const Count size = std::max<Count>(section.count("autotp_size", 1, {0, ranks * 1024}), 1);
  if (size == 1) return 1;
  if (model.experts() || model.vision || model.delta_rule() || model.uses_remote_code ||
      model.attention()->projections != Projections::separate) {
    section.fail("autotp_size", "modelled only for dense text models with separate projections");
  }
  const Count common = std::gcd(ranks, model.attention()->kv_heads);
  if (common % size == 0) return size;
  std::vector<Count> dividing;
  for (Count other = 1; other <= common; ++other) {
    if (common % other == 0) dividing.push_back(other);
  }
  section.fail("autotp_size", fmt::format("does not divide both the {} key-value heads and the {} devices; use {}",
                                          model.attention()->kv_heads, ranks, fmt::join(dividing, ", ")));
}

bool names_optimizer(const Fields& top) {
  if (!top.has("optimizer")) return false;
  const Fields optimizer = top.section("optimizer");
  const std::string type = lowercase(optimizer.text("type"));
  if (type != "adam" && type != "adamw") optimizer.fail("type", "only AdamW and Adam are modelled");
  const Fields parameters = optimizer.section("params");
  for (const char* key : {"torch_adam", "amsgrad"}) {
    if (parameters.flag(key)) parameters.fail(key, "this setting is not modelled");
  }
  return true;
}

}  // namespace

Document stock_deepspeed(int stage, bool offloads) {
  Json zero = {{"stage", stage}};
  const Json to_cpu = {{"device", "cpu"}, {"pin_memory", true}};
  if (offloads) zero["offload_optimizer"] = to_cpu;
  if (offloads && stage == 3) zero["offload_param"] = to_cpu;
  zero.update({{"overlap_comm", false}, {"contiguous_gradients", true}});
  if (stage == 3) {
    zero.update({{"sub_group_size", kBillion},
                 {"reduce_bucket_size", "auto"},
                 {"stage3_prefetch_bucket_size", "auto"},
                 {"stage3_param_persistence_threshold", "auto"},
                 {"stage3_max_live_parameters", kBillion},
                 {"stage3_max_reuse_distance", kBillion},
                 {"stage3_gather_16bit_weights_on_model_save", true}});
  } else {
    zero.update({{"allgather_bucket_size", kBillion / 2},
                 {"reduce_scatter", true},
                 {"reduce_bucket_size", kBillion / 2},
                 {"round_robin_gradients", true}});
  }
  return {{{"train_batch_size", "auto"},
           {"train_micro_batch_size_per_gpu", "auto"},
           {"gradient_accumulation_steps", "auto"},
           {"gradient_clipping", "auto"},
           {"zero_allow_untested_optimizer", true},
           {"fp16", {{"enabled", "auto"}}},
           {"bf16", {{"enabled", "auto"}}},
           {"zero_optimization", zero}},
          fmt::format("ds_z{}{}_config.json", stage, offloads ? "_offload" : "")};
}

DeepSpeed read_deepspeed(const Document& document, const Job& job, const ModelSpec& model, Count ranks,
                         const Behaviour& behaviour, Warnings& warnings) {
  const Fields top(document);
  const Fields zero = top.section("zero_optimization");
  common_keys("deepspeed").check(top, warnings);
  common_keys("zero").check(zero, warnings);
  for (const char* key : {"offload_optimizer", "offload_param"}) {
    common_keys("offload").check(zero.section(key), warnings);
  }
  for (const char* key : {"bf16", "fp16"}) common_keys("precision").check(top.section(key), warnings);

  DeepSpeed config;
  config.stage = static_cast<int>(zero.count("stage", 0, {0, 3}));
  config.tensor_ranks = read_tensor_ranks(top.section("tensor_parallel"), model, ranks);
  if (config.tensor_ranks > 1 && config.stage == 3) {
    zero.fail("stage", "DeepSpeed refuses it with tensor_parallel; use stage 2");
  }
  check_agreement(top, job, ranks / config.tensor_ranks);
  read_offloads(zero, behaviour, config, warnings);
  read_sizes(zero, model.hidden_size, config);
  config.names_optimizer = names_optimizer(top);
  config.forces_cpu_adam = top.flag("zero_force_ds_cpu_optimizer", true);
  config.overlaps_communication = zero.flag("overlap_comm", config.stage == 3);
  config.has_contiguous_gradients =
      zero.flag("contiguous_gradients", true) || (config.stage < 3 && config.optimizer_offload);
  config.reduces_scattered = zero.flag("reduce_scatter", true);
  config.deals_round_robin = zero.flag("round_robin_gradients");
  config.gathers_at_save = zero.flag(stage3_key(zero, "gather_16bit_weights_on_model_save")) ||
                           zero.flag("stage3_gather_fp16_weights_on_model_save");
  return config;
}

}  // namespace memplan
