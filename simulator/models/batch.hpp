#pragma once

#include "model_specs/job/media.hpp"
#include "model_specs/job/sequence_parallel.hpp"

namespace memplan {

// One micro-batch as the collator hands it over.
struct BatchShape {
  Count samples = 1;
  Count length = 0;   // padding included
  Count padding = 0;  // tokens of padding, in all samples together
  bool has_position_ids = false;
  bool has_square_mask = false;  // made by the collator, to keep packed samples apart
  Pictures images;               // of all samples
  Pictures frames;
  Count unlabelled = 0;  // tokens that are known to have no label, in all samples together
  // These two are set in the batch that the model gets, whose samples and length are then those of its own rows.
  Count joined = 0;  // the samples in the one row of a padding-free batch
  SequenceParallel split;

  auto operator<=>(const BatchShape&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
  bool is_padded() const { return padding > 0; }
  Count real_tokens() const { return samples * length - padding; }
};

}  // namespace memplan
