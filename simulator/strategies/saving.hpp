#pragma once

#include <vector>

#include "simulator/strategies/tuned_model.hpp"

// What checkpoints cost on the host.
namespace memplan {

// Rank 0 copies one file's weights to the host at a time (transformers' modeling_utils.py,
// PreTrainedModel.save_pretrained).
void save_weights(const TunedModel& model, Bytes largest_shard = 50'000'000'000);

// Mirrors `torch.save`, which copies one storage to the host at a time.
void save_tensors(const std::vector<Tensor>& tensors);

// Holds so many bytes on this rank's host for a moment.
void pass_through_host(const char* op, Bytes bytes);

}  // namespace memplan
