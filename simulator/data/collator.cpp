#include "simulator/data/collator.hpp"

#include <algorithm>

#include "simulator/operators/attention.hpp"

namespace memplan {
namespace {

// A picture's tokens come between two markers.
Count tokens_of_each(const Pictures& pictures, const VisionSpec& tower) {
  return Pictures{1, pictures.side}.tokens(tower) + 2;
}

Count tokens_of_dummy(const Media& media, const VisionSpec& tower) {
  return media.dummy.count > 0 && media.dummy_takes_tokens ? tokens_of_each(media.dummy, tower) : 0;
}

// As many of the pictures as `room` tokens hold, or else a smaller one. Takes their tokens from `room`.
Pictures fit_into(Count& room, Pictures pictures, const VisionSpec& tower) {
  if (pictures.count == 0) return pictures;
  while (tower.fixed_side == 0 && pictures.side > tower.merge && tokens_of_each(pictures, tower) > room) {
    pictures.side -= tower.merge;
  }
  pictures.count = std::min(pictures.count, room / tokens_of_each(pictures, tower));
  room -= pictures.count * tokens_of_each(pictures, tower);
  return pictures;
}

Pictures cut_to(Count room, const Pictures& pictures, const VisionSpec& tower) {
  const Count each = pictures.side * pictures.side;
  const Count most = round_up(room * tower.merge * tower.merge, tower.fixed_side > 0 ? std::max<Count>(each, 1) : 1);
  return Patches{std::min(pictures.patches(), most), std::min(each, most)}.as_pictures();
}

// Returns the tokens that the collator adds to the first sample, and masks.
Count add_pictures(const Media& media, const VisionSpec& tower, Count tokens, BatchShape& batch) {
  if (media.is_of_dataset) {
    batch.frames = cut_to(tokens, media.frames, tower);
    batch.images = cut_to(tokens, media.images, tower);
  } else {
    batch.frames = fit_into(tokens, media.frames, tower);
    batch.images = fit_into(tokens, {media.fills_sample ? tokens : media.images.count, media.images.side}, tower);
  }
  for (Pictures* pictures : {&batch.frames, &batch.images}) {
    pictures->count *= batch.samples;
    pictures->spare *= batch.samples;
  }
  if (batch.images.count + batch.frames.count > 0 || media.dummy.count == 0) return 0;
  batch.images = media.dummy;
  return tokens_of_dummy(media, tower);
}

BatchShape with_packing(BatchShape batch, const Scenario& scenario) {
  const Job& job = scenario.job;
  // A picture's size moves the positions after it, so each sample has its own (modeling_qwen2_vl.py, get_rope_index).
  const bool places_patches = scenario.model.vision && scenario.model.vision->places_patches();
  batch.has_position_ids = places_patches || (job.is<Supervised>() && job.packs);
  batch.has_square_mask = job.separates_packed && job.attention != Attention::flash;
  if (job.separates_packed && job.attention == Attention::flash) {  // it drops the padding, or leaves that to attention
    batch.padding = job.recipe.flattens_packed_rows ? 0 : std::max<Count>(batch.padding, 1);
  }
  if (job.packs && job.recipe.masks_packed_rows) batch.padding = std::max<Count>(batch.padding, 1);
  return batch;
}

// A padding-free batch is padded only once its samples are joined.
Count multiple_of_samples(const Job& job) { return job.is_padding_free ? 1 : job.recipe.padding_multiple; }

// Which side of a cut pair was cut is not known.
Count side_length(Count tokens, const Row& row, const Job& job) {
  const bool may_be_longer = row.is_cut && std::max(row.tokens, row.other_tokens) < job.cutoff;
  return job.packs || may_be_longer ? job.cutoff : std::min(tokens, job.cutoff);
}

}  // namespace

BatchShape collate(const Scenario& scenario, Count samples, Count tokens) {
  const Job& job = scenario.job;
  BatchShape batch{.samples = job.takes_pairs() ? 2 * samples : samples};
  const Count added = scenario.model.vision ? add_pictures(scenario.media, *scenario.model.vision, tokens, batch) : 0;
  batch.length = round_up(tokens + added, multiple_of_samples(job));
  batch.padding = batch.samples * (batch.length - tokens);
  // Unless the user describes the batch, a sample of text alone may be as long as one with pictures.
  if (scenario.tokens && scenario.model.vision && job.recipe.selects_states && scenario.media.images.count > 0 &&
      !scenario.media.fills_sample) {
    batch.unlabelled = batch.images.count * tokens_of_each(batch.images, *scenario.model.vision);
  }
  return with_packing(batch, scenario);
}

BatchShape smallest_batch(const Scenario& scenario) {
  return collate(scenario, 1, std::min<Count>(8, scenario.job.cutoff));
}

BatchShape collate_ragged(const Scenario& scenario, Count samples, Count tokens) {
  BatchShape batch = collate(scenario, samples, tokens);
  batch.unlabelled = 0;
  if (!scenario.job.packs && !scenario.job.is_padding_free && tokens > 1 &&
      (scenario.job.recipe.padding_multiple > 1 || samples > 1)) {
    batch.padding = 1;
  }
  // A batch with no picture gets the dummy's tokens on top of the cutoff, so the worst batch is that long.
  if (const Media& media = scenario.media;
      scenario.model.vision && media.fills_sample && tokens_of_dummy(media, *scenario.model.vision) > 0) {
    batch.length =
        round_up(tokens + tokens_of_each(media.dummy, *scenario.model.vision), scenario.job.recipe.padding_multiple);
    batch.padding = std::max<Count>(batch.padding, 1);
  }
  return batch;
}

bool is_worse_unmasked(const Scenario& scenario) {
  return !scenario.job.packs && !scenario.job.is<Chat>() && sdpa_turns_quadratic(scenario);
}

bool sdpa_turns_quadratic(const Scenario& scenario) {
  const ModelSpec& model = scenario.model;
  const Job& job = scenario.job;
  const bool stays_16_bit = job.tuning == Tuning::lora ? job.zero_stage() < 3 : !job.recipe.widens_trainable;
  const DType dtype = job.half_precision.value_or(stays_16_bit ? model.dtype : DType::fp32);
  const Behaviour& behaviour = scenario.stack.behaviour;
  if (job.attention != Attention::sdpa || !behaviour.sdpa_takes_grouped_heads) return false;
  return std::ranges::any_of(model.layers, [&](const LayerSpec& layer) {
    const AttentionSpec* attention = layer.attention();
    if (attention == nullptr || attention->kv_heads == attention->heads) return false;
    if (behaviour.sdpa_repeats_wide_heads && attention->head_dim > kFlashLargestHead) return false;
    return choose_sdpa_kernel(scenario.cluster.device, {.dtype = dtype,
                                                        .head_dim = attention->head_dim,
                                                        .has_fewer_kv_heads = true,
                                                        .drops_out = attention->dropout > 0}) == SdpaKernel::math;
  });
}

bool may_copy_mask(const Scenario& scenario) {
  return scenario.job.attention == Attention::sdpa && scenario.cluster.device.platform == Platform::cuda &&
         scenario.job.recipe.padding_multiple % kEfficientMaskAlignment != 0;
}

void Load::cover(const Load& other) {
  samples = std::max(samples, other.samples);
  length = std::max(length, other.length);
  real_tokens = std::max(real_tokens, other.real_tokens);
  images.cover(other.images);
  frames.cover(other.frames);
  is_padded = other.is_padded;
  copies_mask = other.copies_mask;
}

bool Load::covers(const Load& other) const {
  Load both = *this;
  both.cover(other);
  return both == *this;
}

Count length_of(const Row& row, const Job& job) {
  return side_length(std::max(row.tokens, row.other_tokens), row, job);
}

Load load_of(const Scenario& scenario, const Split& split, std::span<const std::uint32_t> indices) {
  const Job& job = scenario.job;
  const std::vector<Row>& rows = split.rows;
  Load load;
  const auto add = [&](const Row& row, Count tokens) {
    ++load.samples;
    load.length = std::max(load.length, tokens);
    load.real_tokens += tokens;
    load.images += row.images;
    load.frames += row.frames;
  };
  for (const std::uint32_t index : indices) {
    const Row& row = rows[index];
    add(row, job.takes_pairs() ? side_length(row.tokens, row, job) : length_of(row, job));
    if (job.takes_pairs()) add(row, side_length(row.other_tokens, row, job));
  }
  if (scenario.model.vision && scenario.media.dummy.count > 0 && load.images.total + load.frames.total == 0) {
    const Pictures& dummy = scenario.media.dummy;
    const Row& first = rows[indices.front()];
    load.images = {dummy.patches(), dummy.patches()};
    load.length = std::max(
        load.length, side_length(first.tokens, first, job) + tokens_of_dummy(scenario.media, *scenario.model.vision));
  }
  load.length = round_up(load.length, multiple_of_samples(job));
  load.is_padded = load.real_tokens < load.samples * load.length;
  load.copies_mask = may_copy_mask(scenario) && load.length % kEfficientMaskAlignment != 0;
  if (job.attention != Attention::flash && !job.is_padding_free) load.real_tokens = 0;
  return load;
}

BatchShape shape_of(const Load& load, const Scenario& scenario) {
  const Count dropped = load.real_tokens > 0 ? load.samples * load.length - load.real_tokens : 1;
  return with_packing({.samples = load.samples,
                       .length = load.length,
                       .padding = load.is_padded ? std::max<Count>(dropped, 1) : 0,
                       .images = load.images.as_pictures(),
                       .frames = load.frames.as_pictures()},
                      scenario);
}

}  // namespace memplan
