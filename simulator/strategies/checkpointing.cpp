#include "simulator/strategies/checkpointing.hpp"

#include <algorithm>
#include <memory>

#include "simulator/operators/autocast.hpp"
#include "simulator/strategies/tuned_model.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/holding.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {

namespace {

Tensor detached(const Tensor& tensor) {
  if (!tensor) return {};
  Tensor leaf = tensor.detach();
  leaf.set_requires_grad(tensor.requires_grad());
  return leaf;
}

Tensor run_with_grad(bool records, const Block::Forward& forward, const Tensor& hidden, const Tensor& mask) {
  const Scoped grad_mode(runtime().grad_enabled, records);
  return forward(hidden, mask);
}

// torch/utils/checkpoint.py, CheckpointFunction.
Tensor reentrant(const Block::Forward& forward, const Tensor& hidden, const Tensor& mask) {
  Tensor output = run_with_grad(false, forward, hidden, mask);
  const auto recompute = [forward, dtype = runtime().autocast](const Node& node, const Tensor& grad) {
    const Tensor input = detached(node.saved[0]);
    input.set_requires_grad(node.needs(0));  // even if it has come back from the host
    const Tensor input_mask = detached(node.saved[1]);
    Tensor recomputed;
    {
      const Autocast autocast(dtype);
      recomputed = run_with_grad(true, forward, input, input_mask);
    }
    backward(recomputed, grad);
    if (node.needs(1) && !input_mask.grad()) input_mask.set_grad(empty_like("zeros", input_mask));
    if (Hooks* hooks = runtime().module_hooks) hooks->after_recomputation(input, input_mask);
    return Gradients{input.grad(), node.needs(1) ? input_mask.grad() : Tensor()};
  };
  hidden.set_role(Role::checkpoints);
  on_backward(output, {hidden, mask}, {hidden, mask}, recompute);
  mark_as_checkpoint(output);
  return output;
}

// Unsloth's way: the input waits in pinned memory.
Tensor offloaded(const Block::Forward& forward, const Tensor& hidden, const Tensor& mask) {
  const Tensor on_host = empty("checkpoint", hidden.shape(), hidden.dtype(), Place::pinned);
  transfer(hidden.bytes(), Place::pinned);
  Tensor output = run_with_grad(false, forward, hidden, mask);
  const auto recompute = [forward, mask = mask ? mask.detach() : mask, dtype = runtime().autocast](const Node& node,
                                                                                                   const Tensor& grad) {
    const Autocast autocast(dtype);
    const Tensor input = empty_like("checkpoint", node.saved[0]);
    transfer(input.bytes(), Place::pinned);
    input.set_role(Role::checkpoints);
    input.set_requires_grad();
    const Tensor recomputed = run_with_grad(true, forward, input, mask);
    const Scoped plain(runtime().autocast, std::nullopt);
    backward(recomputed, grad);
    if (Hooks* hooks = runtime().module_hooks) hooks->after_recomputation(input, {});
    return Gradients{input.grad()};
  };
  on_backward(output, {hidden}, {on_host}, recompute);
  mark_as_checkpoint(output);
  return output;
}

// torch/utils/checkpoint.py, _checkpoint_without_reentrant_generator.
// The graph is built in forward, but without what its nodes save. The first node that needs its share runs the block
// again, as far as the last operator that saves something.
class Frame final : public SavedTensorHooks, public std::enable_shared_from_this<Frame> {
 public:
  using Saved = std::array<Tensor, kMaxSaved>;

  Frame(Block::Forward forward, const Tensor& hidden, const Tensor& mask)
      : forward_(std::move(forward)), needed_gradient_{hidden.requires_grad(), mask && mask.requires_grad()} {
    inputs_.saved = {hidden, mask};
    inputs_.scope = runtime().scope;
    if (SavedTensorHooks* outer = runtime().saved_tensor_hooks; outer && runtime().grad_enabled) outer->pack(inputs_);
  }

  Tensor run(const Tensor& hidden, const Tensor& mask) {
    const Scoped hooks(runtime().saved_tensor_hooks, this);
    return forward_(hidden, mask);
  }

  void before_kernel(Inputs inputs) override {
    if (!is_recomputed_ || recomputed_.size() + 1 != is_awaited_.size()) return;
    Saved saved;
    std::ranges::copy(inputs, saved.begin());
    if (has_any(saved)) keep(saved);
  }

  void pack(Node& node) override {
    if (!has_any(node.saved)) return;
    if (!is_recomputed_) {
      node.saved = {};
      node.packed_by = shared_from_this();
      node.packed_as = is_awaited_.size();
      is_awaited_.push_back(true);
      return;
    }
    keep(node.saved);
  }

  void unpack(Node& node) override {
    if (!std::exchange(is_recomputed_, true)) recompute();
    node.saved = std::move(recomputed_.at(node.packed_as));
  }

  // Only weak references lead to a node's share, so nothing is kept for a node that is gone (_recomputation_hook).
  void forget(const Node& node) override {
    is_awaited_[node.packed_as] = false;
    if (node.packed_as < recomputed_.size()) recomputed_[node.packed_as] = {};
  }

 private:
  struct Complete {};

  // They are saved as any operator's are, so the hooks around the checkpoint may take them.
  struct SavedInputs final : Node {
    Gradients apply(const Tensor& /*grad*/) override { return {}; }
  };

  static bool has_any(const Saved& saved) {
    return std::ranges::any_of(saved, [](const Tensor& tensor) { return bool{tensor}; });
  }

  void keep(const Saved& saved) {
    for (Tensor& tensor : recomputed_.emplace_back(is_awaited_[recomputed_.size()] ? saved : Saved())) {
      if (tensor && tensor.requires_grad()) tensor = tensor.detach();
    }
    if (recomputed_.size() == is_awaited_.size()) throw Complete();
  }

  void recompute() {
    const Scoped with_grad(runtime().grad_enabled, true);
    const Autocast autocast(autocast_);
    Saved inputs = inputs_.saved;
    if (const std::shared_ptr<SavedTensorHooks> outer = std::exchange(inputs_.packed_by, nullptr)) {
      outer->unpack(inputs_);
      inputs = std::exchange(inputs_.saved, {});
      for (std::size_t i = 0; i < kMaxSaved; ++i) {
        if (inputs[i] && needed_gradient_[i]) inputs[i].set_requires_grad();
      }
    }
    try {
      run(inputs[0], inputs[1]);
    } catch (const Complete&) {
      return;
    }
  }

  Block::Forward forward_;
  SavedInputs inputs_;
  std::array<bool, kMaxSaved> needed_gradient_;
  std::optional<DType> autocast_ = runtime().autocast;
  std::vector<bool> is_awaited_;  // for each node that saves something
  bool is_recomputed_ = false;
  std::vector<Saved> recomputed_;
  Holding holding_{[this](References& references) {
    references.add(Holder::checkpoints, inputs_.saved[0], inputs_.saved[1]);
    references.add_captures(Holder::checkpoints, forward_);
    references.add(Holder::saved_tensors, recomputed_);
  }};
};

Tensor non_reentrant(const Block::Forward& forward, const Tensor& hidden, const Tensor& mask) {
  hidden.set_role(Role::checkpoints);
  return std::make_shared<Frame>(forward, hidden, mask)->run(hidden, mask);
}

template <auto kCheckpoint, bool kOfMask>
Tensor with_input_gradients(const Block::Forward& forward, const Tensor& hidden, const Tensor& mask) {
  hidden.set_requires_grad();
  if (kOfMask && mask && is_float(mask.dtype())) mask.set_requires_grad();
  return kCheckpoint(forward, hidden, mask);
}

template <auto kCheckpoint>
Block::Wrapper as_called_by(const Recipe& recipe) {
  if (!recipe.checkpoints_require_input_gradients) return kCheckpoint;
  return recipe.checkpoints_require_mask_gradients ? &with_input_gradients<kCheckpoint, true>
                                                   : &with_input_gradients<kCheckpoint, false>;
}

Block::Wrapper wrapper_for(const Job& job) {
  switch (job.checkpointing) {
    case Checkpointing::reentrant: return as_called_by<reentrant>(job.recipe);
    case Checkpointing::non_reentrant: return as_called_by<non_reentrant>(job.recipe);
    case Checkpointing::offloaded: break;
  }
  return as_called_by<offloaded>(job.recipe);
}

// Without `use_orig_params`, FSDP 1 takes the parameters off their modules (_flat_param.py,
// FlatParamHandle._use_unsharded_views). A layer with no unit in it then looks frozen.
bool seems_to_train(const Block& block, const Job& job) {
  const Parameters parameters = block.parameters();
  const Fsdp* fsdp = job.fsdp();
  if (fsdp != nullptr && fsdp->version == 1 && !fsdp->keeps_original_parameters && job.tuning != Tuning::lora &&
      (fsdp->wrapping == Fsdp::Wrapping::none ||
       (fsdp->wrapping == Fsdp::Wrapping::by_size && numel_of(parameters) < fsdp->fewest_wrapped))) {
    return false;
  }
  return std::ranges::any_of(parameters, &Parameter::is_trainable);
}

}  // namespace

// accelerate's accelerator.py, Accelerator.prepare_model, and utils/fsdp_utils.py, fsdp2_apply_ac.
void enable_fsdp_checkpointing(CausalLm& model, const Fsdp& fsdp) {
  if (fsdp.checkpoints == Fsdp::Checkpoints::none) return;
  for (Block* block : model.all<Block>()) {
    if (fsdp.checkpoints != Fsdp::Checkpoints::parts_of_layers) block->wrapper = &non_reentrant;
    if (fsdp.checkpoints != Fsdp::Checkpoints::layers) block->wrapper_of_parts = &non_reentrant;
  }
}

void enable_checkpointing(CausalLm& model, const Job& job) {
  const Block::Wrapper wrapper = wrapper_for(job);
  for (Block* block : model.all<Block>()) {
    const bool is_apart = job.recipe.tower && dynamic_cast<TowerBlock*>(block) != nullptr;
    if (!(is_apart ? job.recipe.tower->checkpoints && job.tuning != Tuning::none : job.checkpoints)) continue;
    if (seems_to_train(*block, job)) {
      block->wrapper = wrapper;
    } else if (job.recipe.checkpoints_frozen_layers) {  // Nothing asks for the gradient of such a layer's input.
      block->wrapper = job.recipe.checkpoints_require_input_gradients ? &reentrant : wrapper;
    }
    block->wraps_inside_hooks = runtime().behaviour.checkpoints_inside_hooks;
  }
}

}  // namespace memplan
