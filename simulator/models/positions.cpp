#include "simulator/models/positions.hpp"

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/runtime.hpp"

namespace memplan {
namespace {

// Mirrors masking_utils.py, sdpa_mask. It combines the causal triangle, the window and the padding one at a time.
Tensor boolean_mask(const BatchShape& batch, Count window) {
  const Shape square{1, 1, batch.length, batch.length};
  const auto narrow = [](Tensor& mask, const char* op, const Shape& shape, const Shape& result) {
    const Tensor condition = empty(op, shape, DType::boolean);
    mask = empty("attention_mask", result, DType::boolean);
  };
  Tensor mask;
  if (window > 0) narrow(mask, "gt", square, square);
  narrow(mask, "le", square, square);
  if (window > 0) mask = empty("attention_mask", square, DType::boolean);
  narrow(mask, "index", {batch.samples, 1, 1, batch.length}, square.with(0, batch.samples));
  return mask;
}

// The mask of older releases holds zeros and minus infinity in the hidden states' dtype (modeling_llama.py,
// LlamaModel._update_causal_mask).
Tensor additive_mask(Attention attention, const BatchShape& batch, Count window, DType dtype) {
  const Shape square{1, 1, batch.length, batch.length};
  Tensor mask = empty("full", square, dtype);
  const Tensor future = window > 0 ? empty("gt", square, DType::boolean) : Tensor();
  empty("gt", square, DType::boolean);
  mask = empty("attention_mask", square.with(0, batch.samples), dtype);
  {
    const Tensor padding = empty_like("eq", empty_like("add", mask), DType::boolean);
    empty_like("masked_fill", mask);
  }
  return attention == Attention::sdpa ? empty_like("attention_mask", mask) : mask;
}

// Mirrors modeling_deepseek_v3.py, apply_rotary_pos_emb_interleave.
Tensor rotated_in_pairs(const Tensor& states, const RotaryTables& tables) {
  const Shape half{tables.cos.size(1), 1, tables.cos.size(2), tables.cos.size(3) / 2};
  const Tensor even = slice(states, -1, half[-1]);
  const Tensor odd = slice(states, -1, half[-1]);
  const auto turned = [&](const Tensor& a, const Tensor& b) {
    return add({mul({a, tables.cos.alias(half)}), mul({b, tables.sin.alias(half)})});
  };
  return cat({turned(even, odd), turned(odd, even)});
}

Shape table_shape(const BatchShape& batch, const Rotary& rotary) {
  return {runtime().behaviour.joins_rotary_axes_once ? 1 : rotary.axes, batch.has_position_ids ? batch.samples : 1,
          batch.length, rotary.dim};
}

}  // namespace

RotaryTables rotary_tables(const BatchShape& batch, const Rotary& rotary, DType dtype) {
  const Shape shape = table_shape(batch, rotary);
  const Tensor frequencies = empty("bmm", shape.with(-1, rotary.dim / 2), DType::fp32);
  use_cublas();
  const Tensor angles = cat({frequencies, frequencies});
  if (rotary.kind == Rotary::Kind::complex) return {angles, angles};
  const Tensor cos = mul_scalar(empty_like("cos", angles));
  const Tensor sin = mul_scalar(empty_like("sin", angles));
  const bool stays_wide = rotary.kind == Rotary::Kind::in_fp32 || rotary.kind == Rotary::Kind::fp32_tables;
  if (stays_wide && !runtime().behaviour.family_has_plain_rotary_tables) return {cos, sin};
  return {to(cos, dtype), to(sin, dtype)};
}

RotaryTables look_up_rotary_tables(const BatchShape& batch, const Rotary& rotary, DType dtype) {
  return {empty("index", table_shape(batch, rotary), dtype), empty("index", table_shape(batch, rotary), dtype)};
}

Tensor rotated(const Tensor& states, const RotaryTables& tables) {
  const Shape over_heads{tables.cos.size(1), 1, tables.cos.size(2), tables.cos.size(3)};
  const auto rotate_half = [&] {
    const Tensor front = slice(states, -1, states.size(-1) / 2);
    const Tensor back = slice(states, -1, states.size(-1) / 2);
    return cat({neg(back), front});
  };
  return add({mul({states, tables.cos.alias(over_heads)}), mul({rotate_half(), tables.sin.alias(over_heads)})});
}

void rotate(Tensor& query, Tensor& key, const RotaryTables& given, const Rotary& rotary) {
  const auto copy = [](const Tensor& table) { return empty("cat", table.shape().with(0, 1), table.dtype()); };
  const bool copies = rotary.copies_tables && (rotary.axes == 1 || given.cos.size(0) > 1);
  const RotaryTables tables = copies ? RotaryTables{copy(given.cos), copy(given.sin)} : given;
  std::array states = {query, key};
  const std::array originals = states;
  const auto each = [&](const auto& step) {
    for (std::size_t i = 0; i < states.size(); ++i) states[i] = step(states[i], originals[i]);
  };
  switch (rotary.kind) {
    case Rotary::Kind::alibi: return;
    case Rotary::Kind::reordered:
      if (runtime().behaviour.rotates_pairs_in_place) {
        each([&](const Tensor& x, const Tensor&) { return rotated_in_pairs(x, tables); });
        break;
      }
      each([](const Tensor& x, const Tensor&) { return pad(x, -1, x.size(-1)); });
      [[fallthrough]];
    case Rotary::Kind::halves: each([&](const Tensor& x, const Tensor&) { return rotated(x, tables); }); break;
    case Rotary::Kind::partial:
      each([&](const Tensor& x, const Tensor&) { return rotated(slice(x, -1, rotary.dim), tables); });
      each([&](const Tensor& x, const Tensor& whole) {
        return cat({x, slice(whole, -1, whole.size(-1) - rotary.dim)});
      });
      break;
    case Rotary::Kind::in_fp32: {
      each([](const Tensor& x, const Tensor&) { return to(x, DType::fp32); });
      const std::array wide = states;
      each([&](const Tensor& x, const Tensor&) { return rotated(x, tables); });
      each([](const Tensor& x, const Tensor& original) { return to(x, original.dtype()); });
      break;
    }
    case Rotary::Kind::fp32_tables: {
      each([&](const Tensor& x, const Tensor&) { return rotated(x, tables); });
      const std::array wide = states;
      each([](const Tensor& x, const Tensor& original) { return to(x, original.dtype()); });
      break;
    }
    case Rotary::Kind::complex:
      each(
          [](const Tensor& x, const Tensor& original) { return to(mul_scalar(to(x, DType::fp32)), original.dtype()); });
  }
  query = states[0];
  key = states[1];
}

Tensor attention_mask(Attention attention, const BatchShape& batch, Count window, DType dtype, bool always) {
  const Tensor padding = empty("to", {batch.samples, batch.length}, DType::boolean);
  // masking_utils.py, find_packed_sequence_indices, tells joined samples apart by their positions.
  const bool is_purely_causal =
      !always && batch.joined == 0 && !batch.is_padded() && (window == 0 || batch.length < window);
  if (attention == Attention::flash) return batch.is_padded() ? padding : Tensor();
  if (attention == Attention::sdpa && is_purely_causal) return {};
  if (runtime().behaviour.masks_are_additive) return additive_mask(attention, batch, window, dtype);
  const Tensor mask = boolean_mask(batch, window);
  return attention == Attention::sdpa ? mask : empty_like("attention_mask", mask, dtype);
}

}  // namespace memplan
