// Mirrors TRL's models/activation_offloading.py, OffloadActivations.

#include "simulator/strategies/activation_offload.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "simulator/tensors/holding.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {
namespace {

// TRL's KTO and its chunked losses save tensors for metrics, which no backward pass reaches.
bool saves_for_metrics(const Job& job) {
  const auto* preference = std::get_if<PreferenceLoss>(&job.recipe.loss);
  return job.is<Kto>() || std::holds_alternative<CheckpointedLoss>(job.recipe.loss) ||
         std::holds_alternative<TiledLogProbabilities>(job.recipe.loss) || (preference != nullptr && preference->tiles);
}

Tensor without_broadcast(const Tensor& tensor) {
  Layout layout = tensor.layout();
  for (int dim = 0; dim < layout.sizes.rank(); ++dim) {
    if (layout.strides[dim] == 0) layout.sizes[dim] = 1;
  }
  return layout.sizes == tensor.shape() ? tensor : tensor.alias(layout);
}

class Offloader final : public SavedTensorHooks, public std::enable_shared_from_this<Offloader> {
 public:
  Offloader(const Job& job, const ActivationOffload& config, std::optional<ModuleId> head, Ref<Node>& last_node)
      : config_(config),
        head_(head),
        last_node_(last_node),
        // It notes the weights' addresses before DeepSpeed or FSDP moves them.
        finds_weights_(config.spares_weights && job.data_parallel() != nullptr),
        spares_weights_(finds_weights_ || job.zero_stage() == 3) {
    if (saves_for_metrics(job)) waiting_.insert(next_node_++);
  }

  void before_kernel(Inputs saved) override {
    if (head_ == runtime().scope.module) return;
    for (const Tensor& tensor : saved) {
      if (tensor) early_.emplace(tensor.impl().get(), take(tensor));
    }
  }

  void pack(Node& node) override {
    if (head_ == node.scope.module) return;
    node.packed_by = shared_from_this();
    node.packed_as = next_node_++;
    for (std::size_t slot = 0; slot < kMaxSaved; ++slot) {
      if (!node.saved[slot]) continue;
      // With nothing left to unpack, it takes the next backward pass for its own, even that of a checkpoint.
      if (waiting_.empty()) own_depth_ = running_.size() + 1;
      waiting_.insert(node.packed_as);
      const auto known = early_.find(node.saved[slot].impl().get());
      std::optional<Sent> sent = known != early_.end() ? known->second : take(node.saved[slot]);
      if (!sent) continue;
      sent->slot = slot;
      sent_.emplace(node.packed_as, *sent);
      node.saved[slot] = {};
    }
    early_.clear();
  }

  void unpack(Node& node) override {
    waiting_.erase(node.packed_as);
    for (auto [entry, end] = sent_.equal_range(node.packed_as); entry != end; entry = sent_.erase(entry)) {
      node.saved[entry->second.slot] = bring_back(entry->second);
    }
    // The hooks call `untyped_storage()`, which leaves a Python object that refers to the storage.
    for (const Tensor& tensor : node.saved) {
      if (tensor && tensor.has_data()) tensor.impl()->storage->has_python_object = true;
    }
  }

  void forget(const Node& node) override { sent_.erase(node.packed_as); }

  void before_node(Node& node) override { running_.push_back({&node}); }

  // A node that got something back lets go of what earlier nodes got, once it has run.
  void after_node() override {
    const Running node = running_.back();
    running_.pop_back();
    if (!node.has_unpacked) return;
    recent_.clear();
    brought_back_.erase(brought_back_.begin(), brought_back_.lower_bound(node.earlier));
  }

 private:
  static constexpr Bytes kSmallest = 1024;
  static constexpr Count kMostRecent = 5;

  struct Sent {
    Count id = 0;
    std::size_t slot = 0;
    Tensor on_host;
    Layout layout;
  };

  struct Running {
    Node* node = nullptr;
    bool has_unpacked = false;
    Count earlier = 0;  // tensors had been brought back
  };

  bool stays(const Tensor& tensor) {
    if (tensor.bytes() < kSmallest || tensor.place() != Place::device) return true;
    if (tensor.impl()->parameter >= 0) return spares_weights_ || tensor.shape().rank() < 2;
    if (tensor.impl()->is_of_weight && finds_weights_) return true;
    const auto is_same = [&](const auto& entry) {
      return entry.second.impl()->storage.get() == tensor.impl()->storage.get() && !tensor.impl()->is_offset;
    };
    if (config_.keeps_repeated && tensor.has_data() && std::ranges::any_of(recent_, is_same)) return true;
    // Which addresses come again is up to the allocator. At worst, each that is free does.
    if (free_addresses_ == 0) return false;
    --free_addresses_;
    return true;
  }

  // Empty if the tensor stays on the device.
  std::optional<Sent> take(Tensor tensor) {
    last_id_ += tensor.impl()->parts;
    if (stays(tensor)) return std::nullopt;
    if (!config_.compacts_broadcasts) tensor = without_broadcast(tensor);
    const bool is_view = !tensor.layout().is_contiguous() || tensor.impl()->is_offset;
    if (config_.compacts_views && is_view) tensor = empty("clone", tensor.shape(), tensor.dtype());
    while (!recent_.empty() && recent_.begin()->first <= last_id_ - kMostRecent) {
      recent_.erase(recent_.begin());
      if (config_.remembers_addresses && running_.empty()) ++free_addresses_;
    }
    const Tensor on_host = empty("offloaded", tensor.shape(), tensor.dtype(), Place::pinned);
    transfer(on_host.bytes(), Place::pinned);
    const Layout layout = tensor.layout().is_dense() ? tensor.layout() : on_host.layout();
    if (config_.uses_stream) recent_[last_id_] = tensor;
    return Sent{.id = last_id_, .on_host = on_host, .layout = layout};
  }

  Tensor bring_back(const Sent& sent) {
    free_addresses_ = 0;
    // The backward pass of a reentrant checkpoint is another graph, whose nodes let go of nothing.
    if (Running& node = running_.back(); !std::exchange(node.has_unpacked, true) && running_.size() == own_depth_) {
      node.earlier = returns_;
      if (config_.uses_stream) last_node_ = Ref(node.node);
    }
    if (recent_.contains(sent.id)) return recent_.at(sent.id);
    const Scoped stream(runtime().stream, config_.uses_stream ? Stream::offload : runtime().stream);
    Tensor tensor = empty("offloaded", sent.layout, sent.on_host.dtype());
    transfer(tensor.bytes(), Place::pinned);
    if (config_.uses_stream) brought_back_[returns_++] = tensor;
    return tensor;
  }

  const ActivationOffload& config_;
  std::optional<ModuleId> head_;
  Ref<Node>& last_node_;
  bool finds_weights_;   // by their addresses, and so their views too
  bool spares_weights_;  // ZeRO-3's linear layers save the parameter itself.
  std::size_t next_node_ = 0;
  Count last_id_ = 0;
  Count returns_ = 0;
  Count free_addresses_ = 0;
  std::size_t own_depth_ = 1;
  std::set<std::size_t> waiting_;                           // the nodes that have yet to unpack
  std::map<const TensorImpl*, std::optional<Sent>> early_;  // taken before their node was made
  std::multimap<std::size_t, Sent> sent_;                   // by node
  std::map<Count, Tensor> recent_;                          // by id; their copies may still be under way
  std::map<Count, Tensor> brought_back_;                    // in the order of their return
  std::vector<Running> running_;                            // the outermost first
  Holding holding_{[this](References& references) {
    for (const auto* stash : {&recent_, &brought_back_}) {
      for (const auto& entry : *stash) references.add(Holder::saved_tensors, entry.second);
    }
  }};
};

}  // namespace

std::shared_ptr<SavedTensorHooks> make_activation_offload(const Job& job, const TunedModel& model,
                                                          Ref<Node>& last_node) {
  if (!job.activation_offload) return nullptr;
  // get_act_offloading_ctx_manager spares the head if it knows its name, which it does not for `score`.
  std::optional<ModuleId> head;
  if (model.module().spec().head.labels == 0) head = model.module().lm_head->id();
  return std::make_shared<Offloader>(job, *job.activation_offload, head, last_node);
}

}  // namespace memplan
