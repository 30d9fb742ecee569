#include "planner/pins.hpp"

#include <algorithm>

namespace memplan {
namespace {

std::vector<Setting> settings_of_checkpoint(const Scenario& given) {
  const Job& job = given.job;
  std::vector settings = {Setting::tuning, Setting::quantization, Setting::optimizer, Setting::packing};
  if (job.packs) settings.push_back(Setting::cutoff);  // It decides which samples make a step.
  if (given.stack.behaviour.resumes_with_saved_batch) settings.push_back(Setting::micro_batch);
  const DeepSpeed* zero = job.deepspeed();
  if (zero == nullptr) {
    settings.push_back(Setting::deepspeed);
    return settings;
  }
  settings.insert(settings.end(), {Setting::zero_stage, Setting::sub_group});
  // Offload swaps the Trainer's AdamW for DeepSpeed's, and neither reads the other's state.
  if (!zero->names_optimizer || zero->optimizer_offload.to_nvme()) settings.push_back(Setting::optimizer_offload);
  return settings;
}

}  // namespace

Pins::Pins(const std::vector<std::string>& kept, const Scenario& given) : trainer_(*given.trainer), keys_(kept) {
  if (!given.job.resumes) return;
  for (const Setting setting : settings_of_checkpoint(given)) keys_.push_back(trainer_.key_of(setting));
}

bool Pins::holds(const std::string& key) const {
  return std::ranges::any_of(keys_, [&](const std::string& kept) { return trainer_.covers(kept, key); });
}

bool Pins::holds(Setting setting) const {
  const std::string key = trainer_.key_of(setting);
  return key.empty() || holds(key);
}

bool Pins::allow(const Sources& before, const Sources& after) const {
  if (keys_.empty()) return true;
  if (before.environment != after.environment && holds(Setting::allocator)) return false;
  return std::ranges::none_of(changes_between(before, after), [&](const Change& change) { return holds(change.key); });
}

}  // namespace memplan
