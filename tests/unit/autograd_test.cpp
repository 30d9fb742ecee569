#include "simulator/tensors/autograd.hpp"

#include "simulator/operators/autocast.hpp"
#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/bundle.hpp"
#include "tests/unit/catch.hpp"

namespace memplan {
namespace {

constexpr Bytes kMatrix = Bytes{64} * 64 * 4;

struct OnDevice {
  Bytes live() const {
    Bytes total = 0;
    for (const Event& event : recording.events) {
      total += event.sign() == 0 || recording.is_workspace(event) ? 0 : event.sign() * event.bytes;
    }
    return total;
  }

  static Tensor matrix(bool requires_grad) {
    Tensor tensor = empty("test", {64, 64}, DType::fp32);
    tensor.set_requires_grad(requires_grad);
    return tensor;
  }

  Recording recording;
  Device device{.compute_capability = 80};
  Behaviour behaviour;
  Runtime state{recording, device, behaviour};
};

}  // namespace

TEST_CASE_METHOD(OnDevice, "a view keeps its storage alive, and a reshape copies only if it has to") {
  Tensor view = transpose(matrix(false), 0, 1);
  CHECK(live() == kMatrix);
  const Tensor same = reshape(transpose(view, 0, 1), {4096});
  CHECK(live() == kMatrix);
  const Tensor copy = reshape(view, {4096});
  CHECK(live() == 2 * kMatrix);
}

TEST_CASE_METHOD(OnDevice, "a linear layer saves its input only for a weight that trains") {
  const bool trains = GENERATE(false, true);
  const Tensor weight = matrix(trains);
  const Tensor leaf = matrix(true);
  const Tensor output = linear(neg(leaf), weight, {});
  CHECK(live() == (trains ? 4 : 3) * kMatrix);
}

TEST_CASE_METHOD(OnDevice, "backward frees what was saved, and leaves one gradient however often it runs") {
  const Tensor leaf = matrix(true);
  for (int pass = 0; pass < 2; ++pass) {
    const Tensor output = silu(silu(leaf));
    backward(output, matrix(false));
    CHECK(live() == 3 * kMatrix);  // the leaf, its gradient and the output
  }
}

TEST_CASE_METHOD(OnDevice, "a bundle keeps what each copy saves, and the temporary tensors of only one") {
  constexpr Count kCopies = 8;
  const Tensor weight = matrix(true);
  const Tensor leaf = matrix(true);
  Tensor output;
  {
    const Bundle bundle(kCopies);
    matrix(false);
    output = linear(neg(leaf), weight, {});
  }
  CHECK(live() == (2 + 2 * kCopies) * kMatrix);  // each copy's input, which is saved, and its output
  output = {};
  CHECK(live() == 2 * kMatrix);
}

TEST_CASE_METHOD(OnDevice, "autocast keeps one cast of a trainable weight until it ends") {
  const Tensor weight = matrix(true);
  weight.impl()->parameter = 0;
  {
    const Autocast autocast(DType::bf16);
    autocast_down(weight);
    autocast_down(weight);
    CHECK(live() == kMatrix + kMatrix / 2);
  }
  CHECK(live() == kMatrix);
}

}  // namespace memplan
