#include "simulator/strategies/ddp.hpp"

#include <algorithm>
#include <deque>
#include <limits>
#include <map>
#include <utility>

#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {
namespace {

constexpr Bytes kFirstBucket = kMiB;
constexpr Bytes kBucket = 25 * kMiB;
constexpr Bytes kBroadcastBucket = 250 * kMiB;
constexpr std::size_t kBroadcastsInFlight = 2;

// A bucket holds one dtype, and closes once it reaches its limit.
std::vector<Parameters> into_buckets(const Parameters& parameters, Bytes first_limit, Bytes limit) {
  struct Open {
    Parameters members;
    Bytes bytes = 0;
    bool is_first = true;
  };
  std::map<DType, Open> open;
  std::vector<Parameters> buckets;
  for (Parameter* parameter : parameters) {
    Open& bucket = open[parameter->tensor.dtype()];
    bucket.members.push_back(parameter);
    bucket.bytes += parameter->bytes();
    if (bucket.bytes < (bucket.is_first ? first_limit : limit)) continue;
    buckets.push_back(std::move(bucket.members));
    bucket = {.is_first = false};
  }
  for (auto& [dtype, bucket] : open) {
    if (!bucket.members.empty()) buckets.push_back(std::move(bucket.members));
  }
  return buckets;
}

Tensor flat_buffer(const char* op, const Parameters& bucket) {
  return buffer(op, Role::communication, numel_of(bucket), bucket.front()->tensor.dtype());
}

}  // namespace

void broadcast(Parameters parameters, std::deque<Parameter> buffers, bool buffers_go_first) {
  buffers.push_front({"inv_freq", kNoModule, without_data({1}, DType::fp32)});  // tiny, but its bucket is then copied
  for (Parameter& buffer : buffers) {
    parameters.insert(buffers_go_first ? parameters.begin() : parameters.end(), &buffer);
  }
  std::vector<Parameters> buckets = into_buckets(parameters, kBroadcastBucket, kBroadcastBucket);
  std::ranges::sort(buckets, {},
                    [&](const Parameters& bucket) { return std::ranges::find(parameters, bucket.front()); });
  std::deque<Tensor> in_flight;
  for (const Parameters& bucket : buckets) {
    if (in_flight.size() == kBroadcastsInFlight) in_flight.pop_front();
    in_flight.push_back(bucket.size() > 1 ? flat_buffer("broadcast", bucket) : Tensor());
  }
}

Ddp::Ddp(const TunedModel& model, const DataParallel& config)
    : model_(model), config_(config), arrival_(model.all().size()) {
  broadcast(model.all(), model.module().buffers);
  if (config.finds_unused) {
    make_buckets(model.trainable(), config.bucket.value_or(kFirstBucket), config.bucket.value_or(kBucket));
  } else {
    make_buckets(model.trainable(), std::numeric_limits<Bytes>::max(), 0);
  }
}

void Ddp::before_forward() const {
  if (runtime().training) broadcast({}, model_.module().buffers);
}

void Ddp::after_gradient(int parameter) { arrival_[parameter] = ++arrived_; }

// Once it has seen the order in which gradients arrive, it rebuilds the buckets in that order. It does so as the second
// step begins, which is the same to the allocator, and here leaves that step like all later ones.
void Ddp::after_step() {
  if (config_.finds_unused || std::exchange(has_rebuilt_, true)) return;
  Parameters parameters = model_.trainable();
  std::ranges::stable_sort(parameters, {}, [&](const Parameter* parameter) { return arrival_[parameter->index()]; });
  make_buckets(parameters, config_.bucket.value_or(kFirstBucket), config_.bucket.value_or(kBucket));
}

void Ddp::after_forward(ModelOutput& output) const {
  if (!config_.finds_unused || !runtime().training) return;
  const auto copy = [](const Tensor& tensor) { return tensor ? clone(tensor) : tensor; };
  ModelOutput clones{copy(output.loss), copy(output.logits), copy(output.values), output.kv_cache};
  for (const Tensor& states : output.hidden_states) clones.hidden_states.push_back(clone(states));
  // All outputs pass through one node (_DDPSink), so the unused loss keeps its graph until its turn in backward.
  Tensor ModelOutput::*const scores = output.values ? &ModelOutput::values : &ModelOutput::logits;
  if (output.values || (output.loss && output.logits && output.logits.requires_grad())) {
    const Tensor unused = without_data({1}, DType::fp32);
    if (output.loss && model_.module().spec().liger.cross_entropy) {
      // A custom function is given zeros for a missing gradient, so this loss runs its whole backward pass.
      on_backward(unused, {output.loss}, {},
                  [](const Node& node, const Tensor&) { return like_inputs("zeros", node); });
    } else if (output.loss && output.loss.requires_grad()) {
      on_backward(unused, {output.loss}, {output.loss}, [](const Node&, const Tensor&) { return Gradients{}; });
      unused.impl()->grad_fn->inputs[0] = {};
      unused.impl()->grad_fn->sequence = output.loss.impl()->grad_fn->sequence;
    }
    const Tensor values = (output.*scores).detach();
    on_backward(values, {output.*scores, unused}, {}, [](const Node&, const Tensor& grad) {
      return Gradients{grad, without_data({1}, DType::fp32)};
    });
    clones.*scores = {};
    clones.*scores = copy(values);
  }
  if (runtime().behaviour.attends_inline) {
    for (Tensor& states : clones.kv_cache) states = clone(states);
  }
  output = clones;
}

// The gradients are copied into the buckets and back.
void Ddp::after_backward(bool synchronized) const {
  if (!synchronized) return;
  for (const Tensor& bucket : buckets_) {
    spend_in_place(bucket.bytes());
    all_reduce(bucket.bytes(), Overlap::with_compute);
  }
}

void Ddp::make_buckets(const Parameters& parameters, Bytes first_limit, Bytes limit) {
  buckets_.clear();
  for (const Parameters& bucket : into_buckets(parameters, first_limit, limit)) {
    buckets_.push_back(flat_buffer("gradient bucket", bucket));
  }
}

}  // namespace memplan
