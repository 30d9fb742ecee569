#include "simulator/tensors/loop.hpp"

#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

constexpr Count kRoundsAtEachEnd = 2;

Bytes growth_since(std::size_t first_event) {
  const std::vector<Event>& events = runtime().recording.events;
  Bytes growth = 0;
  for (std::size_t i = first_event; i < events.size(); ++i) {
    const Event& event = events[i];
    if (event.place == Place::device && event.sign() != 0 && !runtime().recording.is_workspace(event)) {
      growth += event.sign() * round_up(event.bytes, 512);
    }
  }
  return growth;
}

}  // namespace

// In several blocks, since the real ones need no single gap of that size.
Tensor with_saved_bytes(const Tensor& tensor, Bytes bytes) {
  if (!needs_grad({tensor})) return tensor;
  const Scoped no_work(runtime().scope.repeats, 0);
  const auto block = [size = std::max<Bytes>(bytes, 0) / 4] { return empty("loop", Shape{size}, DType::boolean); };
  const std::array blocks = {block(), block(), block(), block()};
  Tensor same = tensor.detach();
  on_backward(same, {tensor}, {blocks[0], blocks[1], blocks[2], blocks[3]},
              [](const Node&, const Tensor& grad) { return Gradients{grad}; });
  return same;
}

void repeat(Count rounds, Tensor& carried, const std::function<void()>& round) {
  const Count run = std::min(rounds, runtime().grad_enabled ? 2 * kRoundsAtEachEnd : kRoundsAtEachEnd);
  for (Count i = 1; i <= run; ++i) {
    const std::size_t first_event = runtime().recording.events.size();
    {
      const Scoped stands_for(runtime().scope.repeats, i == kRoundsAtEachEnd ? 1 + rounds - run : 1);
      round();
    }
    if (i == kRoundsAtEachEnd && run < rounds) {
      carried = with_saved_bytes(carried, growth_since(first_event) * (rounds - run));
    }
  }
}

}  // namespace memplan
