#include "simulator/strategies/saving.hpp"

#include <algorithm>

namespace memplan {

void save_weights(const TunedModel& model, Bytes largest_shard) {
  runtime().recording.host_bytes_of_saver = std::min(largest_shard, bytes_of(model.saved()));
}

void save_tensors(const std::vector<Tensor>& tensors) {
  for (const Tensor& tensor : tensors) {
    if (tensor.is_on_device()) pass_through_host("save", tensor.bytes());
  }
}

void pass_through_host(const char* op, Bytes bytes) { buffer(op, Role::weights, bytes, DType::boolean, Place::host); }

}  // namespace memplan
