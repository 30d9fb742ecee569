#include "simulator/strategies/megatron/recomputation.hpp"

#include <algorithm>
#include <memory>
#include <span>
#include <utility>

namespace memplan {
namespace {

// All but the last layer only queue their work, which the last one then runs inside its own checkpoint.
void share_checkpoint(std::span<DecoderLayer* const> layers) {
  const auto queued = std::make_shared<std::vector<Block::Forward>>();
  for (DecoderLayer* layer : layers.first(layers.size() - 1)) {
    layer->wrapper = [queued](const Block::Forward& forward, const Tensor& hidden, const Tensor& /*mask*/) {
      queued->push_back(forward);
      return hidden;
    };
  }
  layers.back()->wrapper = [queued, checkpoint = layers.back()->wrapper](const Block::Forward& forward,
                                                                         const Tensor& hidden, const Tensor& mask) {
    queued->push_back(forward);
    const auto run = [all = std::exchange(*queued, {})](Tensor x, const Tensor& given) {
      for (const Block::Forward& layer : all) x = layer(x, given);
      return x;
    };
    return checkpoint(run, hidden, mask);
  };
}

}  // namespace

void choose_recomputation(const CausalLm& chunk, const Job& job) {
  const Recomputation& asked = job.megatron()->recomputation;
  if (chunk.tower != nullptr && !asked.of_tower) {
    for (Block* block : chunk.tower->all<Block>()) block->wrapper = nullptr;
  }
  const std::vector<DecoderLayer*> layers = chunk.all<DecoderLayer>();
  const Count whole = job.checkpoints ? std::min(asked.layers.value_or(std::ssize(layers)), std::ssize(layers)) : 0;
  for (Count i = whole; i < std::ssize(layers); ++i) {
    const Block::Wrapper checkpoint = std::exchange(layers[i]->wrapper, nullptr);
    if (chunk.spec().layers[i].experts() != nullptr ? asked.of_experts : asked.of_mlp) {
      layers[i]->feed_forward_wrapper = checkpoint;
    }
  }
  for (Count first = 0; asked.layers_together > 1 && first < whole; first += asked.layers_together) {
    share_checkpoint(std::span(layers).subspan(first, std::min(asked.layers_together, whole - first)));
  }
}

}  // namespace memplan
