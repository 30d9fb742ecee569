#include "trainers/common/back_end_edits.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>

#include "support/fields.hpp"
#include "support/secrets.hpp"
#include "trainers/common/deepspeed.hpp"

namespace memplan {
namespace {

constexpr const char* kZero = "zero_optimization";

std::string in_zero(const std::string& key) { return std::string(kZero) + '.' + key; }

void set_offload(Document& config, const std::string& section, bool offloads, bool pins_memory) {
  const std::string device = Fields(config).section(kZero).section(section).text("device", "none");
  if (offloads && device == "cpu") {
    config.set(in_zero(section) + ".pin_memory", pins_memory);
  } else if (offloads) {
    config.set(in_zero(section), {{"device", "cpu"}, {"pin_memory", pins_memory}});
  } else if (device != "none") {
    config.erase(in_zero(section));
  }
}

void add_changes(const Json& before, const Json& after, const std::string& prefix, std::vector<Change>& changes) {
  Json both = after;
  for (const auto& entry : before.items()) both.emplace(entry.key(), Json());
  for (const auto& [key, value] : both.items()) {
    const Json old = before.value(key, Json());
    if (old == value) continue;
    const auto text = [](const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); };
    const bool is_secret_key = is_secret(key);
    const auto shown = [&](const Json& json) {
      return json.is_null() || !(is_secret_key || holds_secret(text(json))) ? text(json) : text("(hidden)");
    };
    changes.push_back({prefix + key, shown(old), shown(value)});
  }
}

Json fsdp_section(const Sources& sources) {
  const Json section = sources.accelerate ? sources.accelerate->root().value("fsdp_config", Json()) : Json();
  return section.is_object() ? section : Json::object();
}

// Only accelerate's launcher keeps the whole model off the device, so the plan's FSDP is always set up there.
void set_fsdp(Sources& sources, const Sharding& sharding) {
  const bool is_first = sharding.fsdp_version == 1;
  Json section = fsdp_section(sources);
  if (section.value("fsdp_version", Json(1)) != sharding.fsdp_version) {
    section = {{"fsdp_version", sharding.fsdp_version},
               {"fsdp_state_dict_type", section.value("fsdp_state_dict_type", Json("FULL_STATE_DICT"))}};
  }
  if (is_first) {
    section.emplace("fsdp_backward_prefetch", "BACKWARD_PRE");
    section["fsdp_sharding_strategy"] = sharding.stage == 3 ? "FULL_SHARD" : "SHARD_GRAD_OP";
    section["fsdp_sync_module_states"] = true;
  } else {
    section["fsdp_reshard_after_forward"] = sharding.stage == 3;
  }
  section.update({{"fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP"},
                  {"fsdp_cpu_ram_efficient_loading", true},
                  {"fsdp_offload_params", sharding.offloads_parameters}});
  Document config =
      sources.accelerate.value_or(Document({{"compute_environment", "LOCAL_MACHINE"}}, "accelerate.yaml"));
  config.set("distributed_type", "FSDP");
  config.set("fsdp_config", section);
  config.erase("deepspeed_config");
  sources.accelerate = config;
  for (const char* key : {"fsdp", "fsdp_config", "deepspeed"}) sources.train.erase(key);
  sources.deepspeed.reset();
  sources.fsdp_config.reset();
}

Json zero_section(const Sources& sources) {
  const Json section = sources.deepspeed ? sources.deepspeed->root().value(kZero, Json()) : Json();
  return section.is_object() ? section : Json::object();
}

void mark_stock_values(std::span<Change> changes, const Json& section) {
  const Json stage = section.value("stage", Json());
  if (changes.empty() || !stage.is_number_integer()) return;
  const Json stock = stock_deepspeed(stage.get<int>(), false).root()[kZero];
  for (Change& change : changes) {
    const std::string key = change.key.substr(in_zero("").size());
    change.is_stock = key != "stage" && change.before == "null" && stock.contains(key) && stock[key] == section[key];
  }
}

}  // namespace

std::string back_end_key_of(Setting setting) {
  switch (setting) {
    case Setting::zero_stage: return "stage";
    case Setting::optimizer_offload: return "offload_optimizer";
    case Setting::pinned_offload: return "pin_memory";
    case Setting::nvme_buffer: return "offload_param.buffer_size";
    case Setting::reduce_bucket: return "reduce_bucket_size";
    case Setting::prefetch_bucket: return "stage3_prefetch_bucket_size";
    case Setting::max_live: return "stage3_max_live_parameters";
    case Setting::max_reuse_distance: return "stage3_max_reuse_distance";
    case Setting::sub_group: return "sub_group_size";
    case Setting::gathered_save: return "stage3_gather_16bit_weights_on_model_save";
    case Setting::fsdp_host_loading: return "fsdp_cpu_ram_efficient_loading";
    default: return "";
  }
}

// A new stage brings the stock settings for the keys that the user has not set.
void set_sharding(Sources& sources, const Sharding& sharding) {
  if (sharding.fsdp_version > 0) return set_fsdp(sources, sharding);
  const Document stock = stock_deepspeed(sharding.stage, false);
  const Json given = zero_section(sources);
  Document config = sources.deepspeed.value_or(stock);
  for (const char* key : {"bf16", "fp16"}) {
    if (!Fields(config).has(key)) config.set(key, stock.root()[key]);
  }
  if (given.value("stage", Json()) != sharding.stage) {
    for (const auto& [key, value] : stock.root()[kZero].items()) {
      const bool is_given = given.contains(key) || (key.starts_with("stage3_") && given.contains(key.substr(7)));
      if (key == "stage" || !is_given) config.set(in_zero(key), value);
    }
  }
  for (const auto& entry : given.items()) {
    const bool is_outdated =
        entry.key().starts_with("cpu_offload") || (sharding.stage < 3 && entry.key().starts_with("stage3_"));
    if (is_outdated) config.erase(in_zero(entry.key()));
  }
  set_offload(config, "offload_optimizer", sharding.offloads_optimizer, sharding.pins_memory);
  set_offload(config, "offload_param", sharding.offloads_parameters, sharding.pins_memory);
  sources.deepspeed = config;
}

void set_zero_size(Sources& sources, Setting size, Count elements) {
  const std::string key = back_end_key_of(size);
  const bool is_unprefixed = key.starts_with("stage3_") && zero_section(sources).contains(key.substr(7));
  if (sources.deepspeed) sources.deepspeed->set(in_zero(is_unprefixed ? key.substr(7) : key), elements);
}

void let_trainer_size_batches(Sources& sources) {
  if (!sources.deepspeed) return;
  for (const char* key : {"train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"}) {
    sources.deepspeed->set(key, "auto");
  }
}

std::vector<Change> changes_in_documents(const Sources& before, const Sources& after, const KeyTable& keys) {
  std::vector<Change> changes;
  for (const auto& [old_name, name] : keys.renamed()) {
    if (std::ranges::count(before.old_names, old_name) == std::ranges::count(after.old_names, old_name)) continue;
    const Json value = after.train.root().value(name, Json());
    add_changes({{old_name, value}}, {{name, value}}, "", changes);
  }
  add_changes(before.train.root(), after.train.root(), "", changes);
  add_changes(before.stack.versions, after.stack.versions, "stack.", changes);
  const std::size_t first_of_zero = changes.size();
  add_changes(zero_section(before), zero_section(after), in_zero(""), changes);
  mark_stock_values(std::span(changes).subspan(first_of_zero), zero_section(after));
  add_changes(fsdp_section(before), fsdp_section(after), "fsdp_config.", changes);
  return changes;
}

}  // namespace memplan
