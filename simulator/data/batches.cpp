#include "simulator/data/batches.hpp"

#include <algorithm>
#include <utility>

namespace memplan {

namespace {

// transformers' data/data_collator.py, DataCollatorWithFlattening, and its like in each trainer.
BatchShape as_model_gets(BatchShape shape, const Job& job) {
  if (job.is_padding_free) {
    shape.length = round_up(shape.real_tokens(), job.recipe.padding_multiple);
    shape.joined = std::exchange(shape.samples, 1);
    shape.padding = 0;
    shape.has_position_ids = true;
    shape.has_square_mask = false;
  }
  shape.split = job.sequence;
  shape.length = ceil_div(shape.length, job.sequence.ranks());
  shape.padding = ceil_div(shape.padding, job.sequence.ranks());
  return shape;
}

}  // namespace

Batch make_batch(const BatchShape& collated, const Scenario& scenario) {
  const BatchShape shape = as_model_gets(collated, scenario.job);
  const ModelSpec& model = scenario.model;
  const DType dtype = scenario.job.recipe.input_dtype;
  const auto ids = [&](const char* name) { return empty(name, {shape.samples, shape.length}, DType::int64); };
  Batch batch{.shape = shape, .input_ids = ids("input_ids")};
  if (shape.has_square_mask) {
    batch.attention_mask = empty("attention_mask", {shape.samples, 1, shape.length, shape.length}, dtype);
  } else if (shape.joined == 0) {
    batch.attention_mask = ids("attention_mask");
  }
  // A single row loses each token without a label. Several lose only their first columns, and so at worst none.
  const Count labelled = shape.samples == 1 ? std::max<Count>(shape.length - shape.unlabelled, 1) : shape.length;
  batch.labels = empty("labels", {shape.samples, labelled}, DType::int64);
  batch.selects_states = scenario.job.recipe.selects_states;
  if (shape.has_position_ids) {
    const Count axes = model.vision && model.vision->places_patches()
                           ? 4
                           : 1;  // the place in the text, and a patch's time, height and width
    batch.position_ids = empty("position_ids", {axes, shape.samples, shape.length}, DType::int64);
  }
  if (const std::optional<VisionSpec>& tower = model.vision) {
    const Count values = tower->channels * tower->frames * tower->patch * tower->patch;
    const Count patches = std::max(shape.images.patches(), shape.images.count * tower->padded_to);
    batch.image_pixels = empty("pixel_values", {patches, values}, dtype);
    batch.frame_pixels = empty("pixel_values", {shape.frames.patches(), values}, dtype);
  }
  const Media& media = scenario.media;
  if (const Count sound =
          std::max(shape.samples * std::min(media.audio_tokens, shape.length), media.dummy_audio_tokens);
      model.audio && sound > 0) {
    batch.audio_features = empty("input_features", {2 * sound, 2 * model.audio->mel_bins}, dtype);
  }
  return batch;
}

Bytes bytes_of(const Batch& batch) {
  Bytes total = 0;
  for (const Tensor& tensor : {batch.input_ids, batch.attention_mask, batch.labels, batch.position_ids,
                               batch.image_pixels, batch.frame_pixels, batch.audio_features}) {
    if (tensor) total += tensor.bytes();
  }
  return total;
}

}  // namespace memplan
