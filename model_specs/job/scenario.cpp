#include "model_specs/job/scenario.hpp"

#include <algorithm>
#include <cmath>

#include "model_specs/job/trainer.hpp"

namespace memplan {

Count Scenario::longest_sample() const {
  return data && !job.packs ? data->train.longest(job.cutoff) : tokens.value_or(job.cutoff);
}

Count Scenario::longest_supported() const {
  constexpr Count kMostTokens = 1 << 24;
  constexpr double kMostScores = 0x1p48;
  const Count samples = std::max(job.batch, job.eval_batch.value_or(1)) * (job.takes_pairs() ? 2 : 1);
  const Count heads = model.attention() ? model.attention()->heads : 1;
  const Count squares = job.is_padding_free && job.attention != Attention::flash ? samples * samples : samples;
  const auto by_scores = static_cast<Count>(std::sqrt(kMostScores / static_cast<double>(squares * heads)));
  return std::min({kLongestSample, kMostTokens / samples, by_scores});
}

Count Scenario::longest_useful() const {
  return std::max(job.cutoff, std::min(model.context_length, longest_supported()));
}

bool Scenario::computes_in_16_bits() const {
  return job.half_precision || (!job.recipe.widens_trainable && is_16_bit(model.dtype));
}

std::string Scenario::key_of(Setting setting) const { return trainer->key_of(setting); }

}  // namespace memplan
