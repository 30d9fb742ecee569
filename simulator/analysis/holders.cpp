#include "simulator/analysis/holders.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <string_view>
#include <tuple>

#include "simulator/graph/retention_graph.hpp"
#include "simulator/loops/training.hpp"

namespace memplan {
namespace {

constexpr std::size_t kMostHolders = 10;

struct HolderWords {
  const char* name;
  const char* why;
};

const char* why_code_holds_tensors_in(Phase phase) {
  switch (phase) {
    case Phase::setup: return "The code that loads the model and sets up training is working on these.";
    case Phase::forward: return "The forward pass still has these in variables, or is working on them.";
    case Phase::backward: return "The backward pass is working on these, as results or as scratch space.";
    case Phase::optimizer_step: return "The optimizer step makes these, and frees them before it ends.";
    case Phase::eval: return "The evaluation still has these in variables, or is working on them.";
    case Phase::save: break;
  }
  return "The code that saves the model is working on these.";
}

HolderWords words_for(Holder holder, Phase phase) {
  switch (holder) {
    case Holder::parameters: return {"model parameters", "The model keeps its weights for the whole run."};
    case Holder::gradients:
      return {"parameter gradients", "Each trained parameter keeps its gradient until it is reduced or applied."};
    case Holder::optimizer_state:
      return {"optimizer state", "The optimizer keeps running averages of the gradients from one step to the next."};
    case Holder::master_weights:
      return {"master weights", "The optimizer updates its own copy of the weights that it trains."};
    case Holder::ddp_buckets:
      return {"DDP buckets", "DDP keeps a second copy of the gradients, in which it averages them over the devices."};
    case Holder::zero_buckets:
      return {"ZeRO buckets", "DeepSpeed collects gradients in buffers before it sends them to other devices or RAM."};
    case Holder::zero_gradients:
      return {"ZeRO gradients", "DeepSpeed adds up the gradients that this device is responsible for."};
    case Holder::zero_shards: return {"ZeRO-3 shards", "This device keeps its share of every weight."};
    case Holder::zero_gathered:
      return {"ZeRO-3 gathered weights", "ZeRO-3 keeps a weight whole while it is in use, is needed soon or is small."};
    case Holder::fsdp_shards: return {"FSDP shards", "This device keeps its share of every weight."};
    case Holder::fsdp_gathered:
      return {"FSDP gathered weights",
              "FSDP keeps weights whole from when it fetches them until it shards them again."};
    case Holder::fsdp_gradients:
      return {"FSDP gradients", "FSDP keeps whole gradients until it reduces them, and then this device's share."};
    case Holder::fsdp_buckets:
      return {"FSDP reduce buffer", "FSDP keeps the last gradients that it sent until it sends the next."};
    case Holder::megatron_gradients:
      return {"Megatron gradient buffer", "Megatron adds up all gradients in a buffer that lasts for the whole run."};
    case Holder::pipeline:
      return {"pipeline inputs", "A stage keeps what it received for each micro-batch until that one's backward pass."};
    case Holder::batches: return {"input batches", "The trainer moves all of a step's batches to the device at once."};
    case Holder::library_buffers:
      return {"library buffers", "The math libraries make scratch space at their first call, and never free it."};
    case Holder::kv_cache: return {"KV cache", "Each layer keeps its keys and values for the tokens that follow."};
    case Holder::checkpoints:
      return {"gradient checkpoints", "Each layer's input is kept so that the backward pass can run the layer again."};
    case Holder::saved_tensors:
      return {"tensors saved for backward", "Autograd keeps what the backward pass needs to work out the gradients."};
    case Holder::incoming_gradients:
      return {"gradients in flight", "The backward pass is handing these from one operator to the one before it."};
    case Holder::autocast_cache:
      return {"autocast cache", "Autocast keeps a 16-bit copy of each trained weight until the forward pass ends."};
    case Holder::running_code: break;
  }
  return {"running code", why_code_holds_tensors_in(phase)};
}

bool holds_weights(Holder holder) {
  return holder == Holder::parameters || holder == Holder::zero_shards || holder == Holder::fsdp_shards;
}

// The peak often comes as a backward pass begins, and the rest of that pass is the larger part of a micro-step.
class ProfilerOfPeak final : public HeapProfiler {
 public:
  using HeapProfiler::HeapProfiler;

  void before_backward(const Node& /*node*/) override {
    if (snapshot()) throw SeenEnough();
  }
};

// The storages that have the same holders.
struct Share {
  Bytes bytes = 0;
  std::vector<ObjectId> storages;
};

// What several hold is in the retained size of none, so each set of holders gets a share for it.
std::map<std::vector<Holder>, Share> shares_of(const HeapSnapshot& heap, const RetentionGraph& graph) {
  std::map<std::vector<Holder>, Share> shares;
  std::vector<Holder> holders;
  for (ObjectId object = 0; object < heap.objects.size(); ++object) {
    if (heap.objects[object].kind != HeapSnapshot::Kind::storage) continue;
    const std::optional<ObjectId> sole = graph.sole_holder(object);
    holders.clear();
    for (const ObjectId holder : sole ? std::vector{*sole} : graph.holders_of(object)) {
      holders.push_back(heap.objects[holder].holder);
    }
    std::ranges::sort(holders);
    Share& share = shares[holders];
    share.bytes = sole ? graph.retained_bytes(*sole) : share.bytes + graph.retained_bytes(object);
    share.storages.push_back(object);
  }
  return shares;
}

std::string as_part_of(Bytes part, Bytes whole) {
  if (part == whole) return "All of it";
  return fmt::format("{:.0f}% of it",
                     std::clamp(100 * static_cast<double>(part) / static_cast<double>(whole), 1., 99.));
}

// Puts the storages of a snapshot into words.
class HeapDescriber {
 public:
  HeapDescriber(const HeapSnapshot& heap, const RetentionGraph& graph, std::vector<std::string> module_names)
      : heap_(heap), graph_(graph), module_names_(std::move(module_names)) {}

  // A model's states lie in flat buffers, whose shapes and makers tell nothing. Their precision explains their size.
  std::string precision(const Share& share) const {
    std::map<DType, Bytes> by_dtype;
    for (const ObjectId storage : share.storages) {
      by_dtype[heap_.objects[storage].origin.dtype] += heap_.objects[storage].bytes;
    }
    const auto [dtype, bytes] = *std::ranges::max_element(by_dtype, {}, [](const auto& entry) { return entry.second; });
    if (!is_float(dtype)) return "";  // a buffer of bytes may hold anything
    return fmt::format(" {} is {}.", as_part_of(bytes, share.bytes), name_of(dtype));
  }

  // A sentence on the tensors of one kind that take the most bytes, with the node that saved them if one did.
  std::string largest_part(const Share& share) {
    struct Part {
      ObjectId first = 0;
      Count count = 0;
      Bytes bytes = 0;
      bool is_in_one_module = true;
    };
    std::map<std::tuple<std::string_view, std::string_view, DType, Bytes>, Part> parts;
    for (const ObjectId storage : share.storages) {
      const HeapSnapshot::Object& object = heap_.objects[storage];
      const Origin& origin = object.origin;
      Part& part = parts.try_emplace({pattern_of(origin.module), origin.op, origin.dtype, object.bytes}, Part{storage})
                       .first->second;
      ++part.count;
      part.bytes += object.bytes;
      part.is_in_one_module &= origin.module == heap_.objects[part.first].origin.module;
    }
    const Part largest =
        std::ranges::max_element(parts, {}, [](const auto& entry) { return entry.second.bytes; })->second;
    const auto in_words = [&](const Origin& step) {
      const bool is_named = largest.is_in_one_module && step.module != kNoModule;
      const std::string& module = is_named ? module_names_[step.module] : pattern_of(step.module);
      return fmt::format("`{}`{}{}", step.op, module.empty() ? "" : " in ", module);
    };
    const Origin& origin = heap_.objects[largest.first].origin;
    const std::string maker = in_words(origin);
    std::string text = fmt::format(" {} is {} {}[{}] {} from {}", as_part_of(largest.bytes, share.bytes),
                                   largest.count > 1 ? std::to_string(largest.count) : "one", name_of(origin.dtype),
                                   fmt::join(origin.shape, ", "), largest.count > 1 ? "tensors" : "tensor", maker);
    if (const Origin* saver = saver_of(largest.first); saver != nullptr && in_words(*saver) != maker) {
      text += ", saved by " + in_words(*saver);
    }
    return text + '.';
  }

 private:
  // The operator whose node keeps the storage alive, if that says more than the holder's name does.
  const Origin* saver_of(ObjectId storage) const {
    const std::vector<ObjectId> path = graph_.retaining_path(storage);
    const HeapSnapshot::Object& referrer = heap_.objects[path[path.size() - 2]];
    const bool is_saver = heap_.objects[path.front()].holder == Holder::saved_tensors &&
                          referrer.kind == HeapSnapshot::Kind::node && *referrer.origin.op != '\0';
    return is_saver ? &referrer.origin : nullptr;
  }

  const std::string& pattern_of(ModuleId module) {
    const auto [known, is_new] = patterns_.try_emplace(module);
    if (is_new && module != kNoModule) known->second = without_indices(module_names_[module]);
    return known->second;
  }

  const HeapSnapshot& heap_;
  const RetentionGraph& graph_;
  std::vector<std::string> module_names_;
  std::map<ModuleId, std::string> patterns_;
};

}  // namespace

std::vector<PeakHolder> find_holders(const Scenario& scenario, const Workload& workload, StorageId peak) {
  ProfilerOfPeak profiler(peak);
  const auto should_continue = [&](const Recording&) { return !profiler.snapshot(); };
  std::vector<std::string> module_names =
      record_training(scenario, workload,
                      {.keeps_events = false, .should_continue = should_continue, .observer = &profiler})
          .module_names;
  const std::optional<HeapSnapshot>& heap = profiler.snapshot();
  if (!heap) return {};
  const RetentionGraph graph(*heap);
  HeapDescriber describer(*heap, graph, std::move(module_names));
  std::vector<PeakHolder> found;
  for (const auto& [holders, share] : shares_of(*heap, graph)) {
    std::vector<const char*> names;
    for (const Holder holder : holders) names.push_back(words_for(holder, heap->phase).name);
    const Holder first = holders.front();
    std::string why = holders.size() == 1 ? words_for(first, heap->phase).why
                                          : "These hold the same tensors, which are freed only when all have let go.";
    if (scenario.reference && holds_weights(first)) why += " The reference model's weights are here too.";
    why += only_borrows(first) ? describer.largest_part(share) : describer.precision(share);
    found.push_back({fmt::format("{}", fmt::join(names, " + ")), share.bytes, std::move(why)});
  }
  std::ranges::stable_sort(found, std::greater(), &PeakHolder::bytes);
  found.resize(std::min(found.size(), kMostHolders));
  return found;
}

}  // namespace memplan
