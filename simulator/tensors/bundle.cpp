#include "simulator/tensors/bundle.hpp"

#include <algorithm>
#include <span>

namespace memplan {

Bundle::Bundle(Count copies)
    : copies_(copies),
      first_event_(runtime().recording.events.size()),
      repeats_(runtime().scope.repeats, static_cast<std::uint16_t>(copies)),
      current_(runtime().bundle, this) {}

Bundle::~Bundle() {
  for (const Event& event : std::span(runtime().recording.events).subspan(first_event_)) {
    if (event.sign() >= 0) continue;
    const auto freed = std::ranges::lower_bound(watched_, event.id, {}, &Watched::id);
    if (freed != watched_.end() && freed->id == event.id) freed->storage = nullptr;
  }
  for (const auto& [id, storage, dtype] : watched_) {
    if (storage != nullptr) multiply(*storage, dtype, copies_);
  }
}

void Bundle::watch(const Tensor& made) {
  Storage* storage = made.impl()->storage.get();
  watched_.push_back({storage->allocation.id, storage, made.dtype()});
}

void multiply_gradient(const Tensor& gradient, Count copies) {
  gradient.impl()->copies = static_cast<std::uint8_t>(copies);
  if (copies > 1 && gradient.has_data()) multiply(*gradient.impl()->storage.get(), gradient.dtype(), copies);
}

}  // namespace memplan
