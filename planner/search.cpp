#include "planner/search.hpp"

#include <algorithm>
#include <utility>

#include "model_specs/hardware/overheads.hpp"
#include "planner/edits.hpp"
#include "simulator/analysis/estimate.hpp"
#include "simulator/analysis/verdict.hpp"
#include "simulator/tensors/recording.hpp"
#include "support/run_all.hpp"

// Best first. Each candidate has a lower bound on its step time, from those estimated so far that can only be faster,
// and is ruled out once a lighter one is known to overfill the card. The candidate with the lowest bound on its cost is
// estimated next. One that is still the lowest after that is simulated in full, and is the best if it fits.
namespace memplan {
namespace {

bool is_no_faster(const Sharding& a, const Sharding& b) {
  if (a.uses_nvme || b.uses_nvme || a.fsdp_version > 0 || b.fsdp_version > 0) return a == b;
  return a.stage == b.stage && a.offloads_optimizer >= b.offloads_optimizer &&
         a.offloads_parameters >= b.offloads_parameters && a.pins_memory <= b.pins_memory;
}

// Liger's loss works in chunks, which is slower for short samples, generous buckets cost copies, and a larger
// batch of real samples has more padding.
bool is_no_faster(const Candidate& a, const Candidate& b, const Choices& choices) {
  return is_no_faster(a.sharding, b.sharding) &&
         (a.buckets == b.buckets || (a.buckets == Buckets::lean && b.buckets == Buckets::own)) &&
         choices.recomputes_as_much(a, b) && (choices.pads_batches() ? a.batch == b.batch : a.batch <= b.batch) &&
         speed_rank(a.attention) <= speed_rank(b.attention) && a.uses_liger == b.uses_liger && a.reenters == b.reenters;
}

bool has_same_kernels(const Candidate& a, const Candidate& b) {
  return a.attention == b.attention && a.uses_liger == b.uses_liger && a.reenters == b.reenters;
}

// Activations grow with the batch from at least the resident bytes.
double share_of_growth(Count batch, Count known_batch) {
  static const double kTrusted = assumed("search_trusted_share_of_growth");
  return batch >= known_batch ? 1 : kTrusted * static_cast<double>(batch) / static_cast<double>(known_batch);
}

bool needs_as_much_ram(const Candidate& candidate, const Candidate& known) {
  return candidate.buckets == known.buckets &&
         (known.recompute != Recompute::offloaded ||
          (candidate.recompute == known.recompute && candidate.batch >= known.batch));
}

}  // namespace

Search::Search(const Choices& choices, bool may_need_expansion)
    : choices_(choices), may_need_expansion_(may_need_expansion) {
  for (const Candidate& candidate : choices.all()) price(entries_.emplace_back(Entry{candidate}));
}

std::optional<Found> Search::best(const Filter& admits) {
  while (true) {
    Entry* lowest = nullptr;
    for (Entry& entry : entries_) {
      if (entry.state == State::fails || (lowest != nullptr && entry.cost >= lowest->cost)) continue;
      if (admits(entry.candidate)) lowest = &entry;
    }
    if (lowest == nullptr) return std::nullopt;
    if (lowest->state == State::fits) return Found{lowest->candidate, lowest->cost, lowest->step_seconds, lowest->host};
    if (lowest->state == State::bounded) {
      examine(*lowest, admits);
    } else {
      confirm(*lowest);
    }
  }
}

// The cheapest of the entries whose bounds the estimate of this one will not raise.
Search::Entry* Search::likely_after(const Entry& entry, const Filter& admits) {
  Entry* lowest = nullptr;
  for (Entry& other : entries_) {
    if (&other == &entry || other.state != State::bounded || other.estimated) continue;
    if (lowest != nullptr && other.cost >= lowest->cost) continue;
    if (admits(other.candidate) && !is_no_faster(other.candidate, entry.candidate, choices_)) lowest = &other;
  }
  return lowest;
}

void Search::make_estimate(Entry& entry) const {
  if (const std::optional<Sources> sources = choices_.sources_of(entry.candidate)) {
    const Scenario scenario = resolve(*sources);
    entry.estimated = std::make_unique<Estimated>(Estimated{estimate(scenario), scenario.cluster});
  }
}

void Search::examine(Entry& entry, const Filter& admits) {
  if (!entry.estimated) {
    std::vector<Task> tasks = {[&] { make_estimate(entry); }};
    if (Entry* next = thread_count() > 1 ? likely_after(entry, admits) : nullptr) {
      tasks.emplace_back([this, next] {
        try {
          make_estimate(*next);
        } catch (const InputError&) {
          return;  // It is raised again if the entry's turn comes.
        }
      });
    }
    run_all(tasks);
  }
  entry.state = entry.estimated ? State::estimated : State::fails;
  if (!entry.estimated) return;
  const auto [found, cluster] = *std::exchange(entry.estimated, nullptr);
  entry.step_seconds = found.step_seconds;
  price(entry);
  for (Entry& other : entries_) {
    if (other.state != State::bounded || other.step_seconds >= found.step_seconds) continue;
    if (!is_no_faster(other.candidate, entry.candidate, choices_)) continue;
    other.step_seconds = found.step_seconds;
    price(other);
  }
  bound_by_parts(entry.candidate, found, cluster);
  gradients_ = found.trainable_parameters * size_of(DType::fp32);
  rule_out_heavier(entry.candidate,
                   {found.resident, found.resident, found.training_peak, found.eval_peak,
                    found.host > cluster.host_memory.value_or(found.host)},
                   cluster);
}

// What the model's passes take depends little on the sharding, and what the sharding takes little on the kernels. So
// a few estimates of each bound all their combinations.
void Search::bound_by_parts(const Candidate& known, const Estimate& found, const Cluster& cluster) {
  static const double kTrusted = assumed("search_trusted_share_of_parts");
  const Count global_batch = choices_.job().batch * choices_.job().accumulation;
  for (Entry& entry : entries_) {
    const Candidate& other = entry.candidate;
    if (entry.state != State::bounded) continue;
    const bool takes_as_many_turns = choices_.pads_batches() ? other.batch == known.batch : other.batch <= known.batch;
    const bool copies_as_much = known.buckets != Buckets::generous || other.buckets == known.buckets;
    const bool works_as_much = takes_as_many_turns && copies_as_much && choices_.recomputes_as_much(other, known);
    const bool has_like_passes =
        has_same_kernels(other, known) && adds_as_much_to_passes(other.sharding, known.sharding);
    StepParts& parts = entry.parts;
    if (has_like_passes && works_as_much) {
      parts.launching = std::max(parts.launching, found.parts.launching);
      parts.computing = std::max(parts.computing, found.parts.computing);
    }
    if (works_as_much && is_no_faster(other.sharding, known.sharding) && other.buckets <= known.buckets &&
        other.reenters == known.reenters) {
      parts.waiting = std::max(parts.waiting, found.parts.waiting);
    }
    if (has_like_passes && choices_.recomputes_as_much(known, other)) {
      const double share = share_of_growth(other.batch, known.batch);
      entry.activations =
          std::max(entry.activations, static_cast<Bytes>(share * static_cast<double>(found.activations)));
    }
    if (other.sharding == known.sharding && other.buckets >= known.buckets &&
        (other.batch < global_batch || known.batch == global_batch) &&
        (!choices_.job().separates_packed || other.attention == known.attention)) {
      entry.resident = std::max(entry.resident, found.resident);
    }
    if (keeps_as_many_weights(other.sharding, known.sharding)) entry.resident = std::max(entry.resident, found.weights);
    const bool holds_alike = other.sharding.stage == known.sharding.stage &&
                             other.sharding.fsdp_version == known.sharding.fsdp_version &&
                             other.recompute == known.recompute && other.reenters == known.reenters;
    if (kTrusted * static_cast<double>(std::max(entry.resident + entry.activations, holds_alike ? found.held : 0)) >
        static_cast<double>(room_on_device(cluster))) {
      entry.state = State::fails;
    } else if (const double least = kTrusted * std::max(parts.launching, parts.computing + parts.waiting);
               least > entry.step_seconds) {
      entry.step_seconds = least;
      price(entry);
    }
  }
}

void Search::confirm(Entry& entry) {
  entry.state = State::fails;
  const std::optional<Sources> sources = choices_.sources_of(entry.candidate);
  if (!sources) return;
  const Sources expanded = choices_.expanded(*sources);
  const Scenario scenario = resolve(may_need_expansion_ ? expanded : *sources);
  std::optional<AllocatorSettings> other;
  if (expanded.environment != sources->environment) {
    other = resolve(may_need_expansion_ ? *sources : expanded).cluster.allocator;
  }
  const Trial trial = try_out(scenario, other);
  if (trial.need > room_on_device(scenario.cluster)) rule_out_alike(entry.candidate);
  if (!trial.fits) {
    const auto peak = [&](Phase phase) { return trial.phase_peak[static_cast<std::size_t>(phase)].value_or(0); };
    return rule_out_heavier(
        entry.candidate,
        {.whatever_the_batch = std::max(peak(Phase::setup), peak(Phase::save)),
         .training = std::max({peak(Phase::forward), peak(Phase::backward), peak(Phase::optimizer_step)}),
         .eval = peak(Phase::eval),
         .overfills_host = trial.overfills_host},
        scenario.cluster);
  }

  entry.needs_expansion = !trial.fits_other_allocator;
  entry.host = trial.host;
  if (may_need_expansion_ || trial.fits_other_allocator) entry.state = State::fits;
  price(entry);
}

// Pinning changes nothing on the device, and larger buckets only add to it.
void Search::rule_out_alike(const Candidate& known) {
  for (Entry& entry : entries_) {
    Candidate other = entry.candidate;
    if (entry.state == State::fits || other.buckets < known.buckets) continue;
    other.buckets = known.buckets;
    other.sharding.pins_memory = known.sharding.pins_memory;
    if (other == known) entry.state = State::fails;
  }
}

void Search::rule_out_heavier(const Candidate& known, const Needs& needs, const Cluster& cluster) {
  const double room = static_cast<double>(room_on_device(cluster)) / assumed("search_trusted_share");
  const Count global_batch = choices_.job().batch * choices_.job().accumulation;
  for (Entry& entry : entries_) {
    const Candidate& candidate = entry.candidate;
    if (entry.state == State::fits || candidate.sharding != known.sharding || candidate.buckets < known.buckets) {
      continue;
    }
    // The queued batches hold a square mask for one kernel and not for another.
    if (choices_.job().separates_packed && candidate.attention != known.attention) continue;
    Bytes least = needs.whatever_the_batch;
    if (has_same_kernels(candidate, known) && choices_.recomputes_as_much(known, candidate)) {
      const double growth =
          share_of_growth(candidate.batch, known.batch) * static_cast<double>(needs.training - needs.resident);
      least = std::max(least, needs.resident + static_cast<Bytes>(growth));
    }
    if (has_same_kernels(candidate, known) && candidate.eval_batch >= known.eval_batch) {
      least = std::max(least, needs.eval);
    }
    const bool accumulates_alike = candidate.batch < global_batch || known.batch == global_batch;
    if (!accumulates_alike) {
      least -= known.sharding.fsdp_version > 0 ? 2 * gradients_ : gradients_;  // FSDP may keep the weights too
    }
    if (static_cast<double>(least) > room ||
        (needs.overfills_host && accumulates_alike && needs_as_much_ram(candidate, known))) {
      entry.state = State::fails;
    }
  }
}

void Search::price(Entry& entry) const {
  entry.cost = choices_.cost(entry.candidate, entry.step_seconds, entry.needs_expansion);
}

}  // namespace memplan
