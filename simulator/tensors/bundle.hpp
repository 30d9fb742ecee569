#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "simulator/tensors/runtime.hpp"
#include "simulator/tensors/tensor.hpp"

namespace memplan {

// A model with many experts runs one of them for each bundle of like ones. While a Bundle lives, work counts once for
// each copy. When it ends, each tensor that was made meanwhile and is still alive grows to the size of all copies. So
// what the experts save for backward adds up, and their temporary tensors, which they make in turn, do not.
class Bundle {
 public:
  static constexpr Count kMostCopies = 128;

  explicit Bundle(Count copies);
  ~Bundle();
  Bundle(const Bundle&) = delete;
  Bundle& operator=(const Bundle&) = delete;

  void watch(const Tensor& made);

 private:
  struct Watched {
    StorageId id;
    Storage* storage;  // It dangles once the events show that it was freed.
    DType dtype;
  };

  Count copies_;
  std::size_t first_event_;
  std::vector<Watched> watched_;
  Scoped<std::uint16_t> repeats_;
  Scoped<Bundle*> current_;
};

// Backward works out one copy's gradient, and a parameter keeps one for each.
void multiply_gradient(const Tensor& gradient, Count copies);

}  // namespace memplan
