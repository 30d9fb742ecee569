#include "planner/choices.hpp"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <nlohmann/json.hpp>
#include <utility>

#include "model_specs/hardware/overheads.hpp"
#include "planner/edits.hpp"
#include "planner/mending.hpp"
#include "simulator/analysis/known_failures.hpp"
#include "simulator/loops/training.hpp"

namespace memplan {
namespace {

constexpr Count kLargestNewBatch = 32;

constexpr double kForAnEditToAvoid = 100;  // more than any difference in time

// As shares of the step time. Speed is an estimate, so a change has to promise at least this much.
struct Costs {
  double edit = assumed("plan_cost_of_edit");
  double package = assumed("plan_cost_of_package");
  double offload = assumed("plan_cost_of_offload");
  double small_eval_batch = assumed("plan_cost_of_small_eval_batch");
};

struct ZeroSize {
  Setting setting;
  Count DeepSpeed::*value;
  Count lean;
  Count generous;
};

constexpr std::array<ZeroSize, 5> kZeroSizes = {{
    {Setting::reduce_bucket, &DeepSpeed::reduce_bucket, 50'000'000, 200'000'000},
    {Setting::prefetch_bucket, &DeepSpeed::prefetch_bucket, 50'000'000, 500'000'000},
    {Setting::max_live, &DeepSpeed::max_live, 100'000'000, 1'000'000'000},
    {Setting::max_reuse_distance, &DeepSpeed::max_reuse_distance, 0, 0},
    {Setting::sub_group, &DeepSpeed::sub_group, 100'000'000, 0},
}};

// Whether FSDP 1 can flatten the model shows only as its engine is set up.
bool can_be_built(const Scenario& scenario) try {
  record_training(scenario, timed_workload(scenario), {.should_continue = [](const Recording&) { return false; }});
  return true;
} catch (const InputError&) {
  return false;
}

}  // namespace

Choices::Choices(Sources base, Constraints constraints)
    : base_(std::move(base)),
      scenario_(resolve(base_)),
      constraints_(std::move(constraints)),
      pins_(constraints_.kept, scenario_),
      own_{sharding_of(job()),
           Buckets::own,
           recompute_of(job()),
           job().batch,
           job().eval_batch.value_or(0),
           job().attention,
           job().uses_liger,
           job().checkpointing != Checkpointing::non_reentrant} {
  std::vector<Candidate> families;
  for (const Sharding& sharding : shardings()) {
    for (const Buckets buckets : {Buckets::generous, Buckets::own, Buckets::lean}) {
      engines_.push_back({sharding, buckets, engine_of(sharding, buckets)});
    }
    for (const bool adds_liger : {true, false}) {
      if (adds_liger && !may_add_liger()) continue;
      for (const Attention attention : attentions()) {
        families.push_back({.sharding = sharding,
                            .attention = attention,
                            .uses_liger = adds_liger || own_.uses_liger,
                            .reenters = own_.reenters});
        if (!may_switch_reentry(sharding)) continue;
        families.push_back(families.back());
        families.back().reenters = !own_.reenters;
      }
    }
  }
  add_candidates(families);
}

void Choices::add_candidates(const std::vector<Candidate>& families) {
  std::vector<Recompute> recomputes = {Recompute::off, Recompute::on, Recompute::offloaded};
  std::erase_if(recomputes, [&](Recompute recompute) {
    if (recompute == own_.recompute) return false;
    if (recompute == Recompute::offloaded && scenario_.key_of(Setting::offloaded_checkpoints).empty()) return true;
    const Sources sources = edited(base_, {.recompute = recompute});
    return !pins_.allow(base_, sources) || !runs(sources);
  });
  const std::vector<Count> sizes = batches();
  const Count least_eval = pins_.holds(Setting::eval_batch) ? own_.eval_batch : std::min<Count>(own_.eval_batch, 1);
  for (Candidate candidate : families) {
    for (const Buckets buckets : {Buckets::generous, Buckets::own, Buckets::lean}) {
      if (!engine_of(candidate.sharding, buckets)) continue;
      candidate.buckets = buckets;
      for (const Recompute recompute : recomputes) {
        if (candidate.reenters != own_.reenters && recompute != Recompute::on) continue;
        candidate.recompute = recompute;
        for (const Count batch : sizes) {
          candidate.batch = batch;
          for (const Count eval_batch : {own_.eval_batch, std::clamp(batch, least_eval, own_.eval_batch), least_eval}) {
            candidate.eval_batch = eval_batch;
            if (all_.empty() || all_.back() != candidate) all_.push_back(candidate);
          }
        }
      }
    }
  }
}

// DeepSpeed is never taken away. Offload brings its own AdamW, and Adafactor would see flat partitions as vectors.
std::vector<Sharding> Choices::shardings() const {
  if (job().fsdp()) return fsdp_shardings();
  std::vector<Sharding> found;
  if (!job().deepspeed() && !constraints_.needs_deepspeed) found.push_back(own_.sharding);
  const bool is_alone = scenario_.cluster.ranks == 1;
  for (int stage = 1; stage <= 3 && !is_alone; ++stage) found.push_back({.stage = stage});
  if (is_alone && (job().deepspeed() || constraints_.needs_deepspeed)) found.push_back({.stage = 2});
  for (const bool pins_memory : {true, false}) {  // unpinned memory is slower, but is not rounded up
    if (!is_torch_adamw(job().optimizer)) break;
    found.push_back({.stage = 2, .offloads_optimizer = true, .pins_memory = pins_memory});
    if (!is_alone) found.push_back({.stage = 3, .offloads_optimizer = true, .pins_memory = pins_memory});
    found.push_back({.stage = 3, .offloads_optimizer = true, .offloads_parameters = true, .pins_memory = pins_memory});
  }
  std::erase_if(found, [&](const Sharding& sharding) {
    if (sharding == own_.sharding) return false;
    if (job().optimizer == OptimizerKind::adafactor) return true;
    const Sources sources = sharded(sharding);
    return !pins_.allow(base_, sources) || !runs(sources) || overflows_partition(resolve(sources));
  });
  if (job().deepspeed() && std::ranges::count(found, own_.sharding) == 0) found.insert(found.begin(), own_.sharding);
  if (constraints_.allows(Allowance::fsdp) && !constraints_.needs_deepspeed) {
    std::ranges::copy(fsdp_shardings(), std::back_inserter(found));
  }
  return found;
}

// FSDP 2 cannot both offload and keep the model off the device as it loads.
std::vector<Sharding> Choices::fsdp_shardings() const {
  std::vector<Sharding> found;
  if (job().fsdp()) found.push_back(own_.sharding);
  if (job().resumes || pins_.holds(Setting::fsdp) || (scenario_.cluster.ranks == 1 && !job().fsdp())) return found;
  for (const auto& [version, stage, offloads] :
       {std::tuple{2, 2, false}, {1, 2, false}, {2, 3, false}, {1, 3, false}, {1, 3, true}}) {
    if (offloads != own_.sharding.offloads_optimizer && pins_.holds(Setting::optimizer_offload)) continue;
    const Sharding sharding{
        .stage = stage, .offloads_optimizer = offloads, .offloads_parameters = offloads, .fsdp_version = version};
    const Sources sources = sharded(sharding);
    if (sharding != own_.sharding && pins_.allow(base_, sources) && runs(sources) && can_be_built(resolve(sources))) {
      found.push_back(sharding);
    }
  }
  return found;
}

// Only kernels that compute the same: SDPA drops Gemma 2's cap on the scores. With fa2, a delta-rule model needs other
// packages and may crash, and models with remote code choose by what is installed.
std::vector<Attention> Choices::attentions() const {
  const ModelSpec& model = scenario_.model;
  const bool flash_runs = !model.delta_rule() && !model.uses_remote_code &&
                          scenario_.cluster.device.compute_capability < 100 &&
                          !scenario_.stack.behaviour.flash_attention_crashes && scenario_.computes_in_16_bits();
  const bool caps_scores = model.attention() != nullptr && model.attention()->caps_scores;
  std::vector<Attention> found;
  for (const Attention attention : {Attention::flash, Attention::sdpa}) {
    if (speed_rank(attention) <= speed_rank(own_.attention) ||
        (attention == Attention::flash ? !flash_runs : caps_scores)) {
      continue;
    }
    const Sources sources = edited(base_, {.attention = attention});
    if (pins_.allow(base_, sources) && runs(sources) && resolve(sources).job.attention == attention) {
      found.push_back(attention);
    }
  }
  found.push_back(own_.attention);
  if (own_.attention == Attention::flash && !pins_.holds(Setting::attention) && !mended(base_, pins_)) {
    found.push_back(caps_scores ? Attention::eager : Attention::sdpa);
  }
  return found;
}

std::vector<Count> Choices::batches() const {
  if (pins_.holds(Setting::micro_batch)) return {own_.batch};
  std::vector<Count> sizes;
  for (Count size = std::max(own_.batch, kLargestNewBatch); size > 0; --size) {
    if (job().batch * job().accumulation % size == 0) sizes.push_back(size);
  }
  return sizes;
}

// ZeRO-3 takes frozen weights well under only one kind, and which that is depends on its version. DDP takes a reward
// model only without reentry.
bool Choices::may_switch_reentry(const Sharding& sharding) const {
  if (pins_.holds(Setting::reentrant_checkpoints) || sharding.fsdp_version > 0) return false;
  if (sharding.stage == Sharding::kNoDeepSpeed) {
    return job().is<RewardModelling>() && own_.reenters && scenario_.cluster.ranks > 1;
  }
  return sharding.stage == 3 && job().tuning != Tuning::full &&
         own_.reenters == scenario_.stack.behaviour.holds_recomputed_frozen_weights;
}

// Its loss reads the head's weight directly, and so would pass over an adapter or a copy.
bool Choices::may_add_liger() const {
  const auto names_head = [](const std::string& name) { return name.find("lm_head") != std::string::npos; };
  const bool has_kernels =
      scenario_.cluster.device.platform == Platform::cuda || scenario_.stack.behaviour.liger_has_ascend_loss;
  return !own_.uses_liger && scenario_.stack.behaviour.liger_knows_model && job().recipe.offers_liger && has_kernels &&
         !pins_.holds(Setting::liger) && std::ranges::none_of(job().lora.targets, names_head) &&
         std::ranges::none_of(job().lora.whole_modules, names_head);
}

// Whether that is a choice of its own. Below stage 3, larger buckets gain nothing.
bool Choices::resize_buckets(Sources& sources, Buckets buckets) const {
  if (buckets == Buckets::own) return true;
  if (!sources.deepspeed || pins_.holds(Setting::deepspeed) || !runs(sources)) return false;
  const DeepSpeed config = *resolve(sources).job.deepspeed();
  if (config.stage < (buckets == Buckets::lean ? 1 : 3)) return false;
  Settings settings;
  for (const auto& [setting, value, lean, generous] : kZeroSizes) {
    const Count size = buckets == Buckets::lean ? std::min(config.*value, lean) : std::max(config.*value, generous);
    if (size != config.*value && !pins_.holds(setting)) settings.zero_sizes.emplace_back(setting, size);
  }
  sources = edited(sources, settings);
  return !settings.zero_sizes.empty();
}

Sources Choices::sharded(const Sharding& sharding) const {
  return sharding == own_.sharding ? base_ : edited(base_, {.sharding = sharding});
}

std::optional<Sources> Choices::engine_of(const Sharding& sharding, Buckets buckets) const {
  for (const Engine& known : engines_) {
    if (known.sharding == sharding && known.buckets == buckets) return known.sources;
  }
  Sources sources = sharded(sharding);
  return resize_buckets(sources, buckets) ? std::optional(sources) : std::nullopt;
}

std::vector<Sources> Choices::floors() const {
  std::vector<Sources> floors;
  std::vector<Candidate> found;
  for (const Candidate& candidate : std::vector(all_.rbegin(), all_.rend())) {
    const auto is_leaner = [&](const Candidate& other) {
      const bool needs_more_ram = other.recompute == Recompute::offloaded && candidate.recompute != other.recompute;
      const bool holds_more_gradients = job().tuning != Tuning::lora &&
                                        candidate.batch == job().batch * job().accumulation &&
                                        other.batch != candidate.batch;
      Sharding unpinned = candidate.sharding;
      unpinned.pins_memory = false;  // It needs no more of the device, and less RAM.
      return (other.sharding == candidate.sharding || other.sharding == unpinned) &&
             other.uses_liger == candidate.uses_liger && other.attention == candidate.attention &&
             other.reenters == candidate.reenters && recomputes_as_much(other, candidate) && !needs_more_ram &&
             !holds_more_gradients;
    };
    if (std::ranges::any_of(found, is_leaner)) continue;
    if (const std::optional<Sources> sources = sources_of(candidate)) {
      found.push_back(candidate);
      floors.push_back(*sources);
    }
  }
  return floors;
}

std::optional<Sources> Choices::sources_of(const Candidate& candidate) const {
  const std::optional<Sources> engine = engine_of(candidate.sharding, candidate.buckets);
  if (!engine) return std::nullopt;
  Settings settings{.adds_liger = candidate.uses_liger != own_.uses_liger};
  if (candidate.recompute != own_.recompute) settings.recompute = candidate.recompute;
  if (candidate.reenters != own_.reenters) settings.reenters = candidate.reenters;
  if (candidate.batch != own_.batch) {
    settings.batch = {candidate.batch, job().batch * job().accumulation / candidate.batch};
  }
  if (candidate.eval_batch != own_.eval_batch) settings.eval_batch = candidate.eval_batch;
  if (candidate.attention != own_.attention) settings.attention = candidate.attention;
  const Sources asked = edited(*engine, settings);
  std::optional<Sources> sources = mended(asked, pins_);
  if (!sources || &sources->train.root() == &asked.train.root()) return sources;
  // Mending takes away a key that this version lacks, and with it what the candidate is.
  const Job mended_job = resolve(*sources).job;
  const bool is_lost =
      (settings.recompute && recompute_of(mended_job) != candidate.recompute) ||
      (settings.adds_liger && !mended_job.uses_liger) ||
      (settings.reenters && (mended_job.checkpointing == Checkpointing::reentrant) != candidate.reenters);
  return is_lost ? std::nullopt : sources;
}

Sources Choices::expanded(Sources sources) const {
  if (!pins_.holds(Setting::allocator)) expand_segments(sources);
  return sources;
}

// Checkpointing makes LoRA send gradients through a frozen vision tower, which can cost more than it saves.
bool Choices::recomputes_as_much(const Candidate& a, const Candidate& b) const {
  if (scenario_.model.vision && b.recompute == Recompute::off) return a.recompute == Recompute::off;
  return a.recompute >= b.recompute;
}

double Choices::cost(const Candidate& candidate, double step_seconds, bool needs_expansion) const {
  static const Costs kCosts;
  const auto count = [](std::initializer_list<bool> facts) {
    return static_cast<double>(std::ranges::count(facts, true));
  };
  const Sharding& sharding = candidate.sharding;
  const bool adds_liger = candidate.uses_liger != own_.uses_liger;
  const double edits = count(
      {sharding.stage != own_.sharding.stage, sharding.fsdp_version != own_.sharding.fsdp_version,
       sharding.is_as_given != own_.sharding.is_as_given,
       sharding.offloads_optimizer != own_.sharding.offloads_optimizer,
       sharding.offloads_parameters != own_.sharding.offloads_parameters,
       sharding.offloads_optimizer &&
           (sharding.pins_memory != own_.sharding.pins_memory || sharding.uses_nvme != own_.sharding.uses_nvme),
       candidate.buckets != own_.buckets, candidate.recompute != own_.recompute, candidate.batch != own_.batch,
       candidate.eval_batch != own_.eval_batch, candidate.attention != own_.attention, adds_liger, needs_expansion});
  const double packages =
      count({adds_liger, candidate.attention == Attention::flash && own_.attention != Attention::flash,
             !job().deepspeed() && sharding != own_.sharding && sharding.fsdp_version == 0});
  const double offloads =
      count({sharding.offloads_optimizer, sharding.offloads_parameters, candidate.recompute == Recompute::offloaded});
  return std::log(step_seconds) + edits * (constraints_.goal == Goal::change ? kForAnEditToAvoid : kCosts.edit) +
         packages * kCosts.package + offloads * kCosts.offload +
         count({candidate.eval_batch < std::min(candidate.batch, own_.eval_batch)}) * kCosts.small_eval_batch;
}

}  // namespace memplan
