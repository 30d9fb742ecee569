#pragma once

#include <functional>
#include <vector>

#include "simulator/models/batch.hpp"
#include "simulator/tensors/tensor.hpp"

namespace memplan {

// What a forward pass is asked for, beside the logits.
enum class Wanted { loss, logits, values, next_token };

class CausalLm;
struct Batch;

// Takes the place of the model's head and loss. What it makes of the last hidden states is the output's `loss`.
using FusedHead = std::function<Tensor(const CausalLm& model, const Batch& batch, const Tensor& hidden)>;

struct Batch {
  BatchShape shape;
  Wanted wanted = Wanted::loss;
  bool wants_hidden_states = false;  // of every layer, among the outputs
  bool keeps_kv_cache = false;       // unless checkpointing turns it off
  bool skips_autocast = false;       // The caller goes past the `forward` that accelerate has wrapped.
  bool selects_states = false;       // `logits_to_keep`, which at worst keeps all
  FusedHead head;
  Tensor input_ids;
  Tensor attention_mask;
  Tensor labels;
  Tensor position_ids;
  Tensor image_pixels;
  Tensor frame_pixels;
  Tensor audio_features;
  Tensor received;  // from the stage before, in a pipeline
};

struct ModelOutput {
  Tensor loss;
  Tensor logits;
  Tensor values;
  std::vector<Tensor> kv_cache;
  std::vector<Tensor> hidden_states;
  std::vector<Tensor> tower_outputs;
};

// A model that is loaded, and so can be run.
class Predictor {
 public:
  virtual ~Predictor() = default;
  virtual ModelOutput forward(const Batch& batch) = 0;
};

}  // namespace memplan
