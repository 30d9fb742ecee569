#include "simulator/operators/sequence_parallel.hpp"

#include <array>
#include <vector>

#include "simulator/operators/attention.hpp"
#include "simulator/operators/parallel.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"
#include "simulator/tensors/spending.hpp"

namespace memplan {
namespace {

// ms-swift's sequence_parallel/ulysses.py, single_all_to_all, and ringmaster's comm.py, _all_to_all. The ranks'
// dimension is moved to the front and back again. With one row, ms-swift's tokens are in that order already.
Tensor trade(const Tensor& x, const Shape& shape, const SequenceParallel& split) {
  const bool always_copies = x.size(0) > 1 || split.stacks_states;
  const bool scatters_heads = shape[2] < x.size(2);
  const bool is_ready = !scatters_heads && !always_copies && x.layout().is_contiguous();
  const Tensor sent = is_ready ? x : empty("contiguous", x.shape(), x.dtype());
  Tensor received = empty("all_to_all", shape, x.dtype());
  exchange_among(split.head_ranks, x.bytes());
  return scatters_heads && !always_copies ? received : empty("contiguous", shape, x.dtype());
}

Tensor all_to_all(const Tensor& x, const Shape& shape, const SequenceParallel& split) {
  if (split.head_ranks == 1) return x;
  Tensor y = trade(x, shape, split);
  on_backward(y, {x}, {}, [split](const Node& node, const Tensor& grad) {
    return Gradients{trade(grad, node.inputs[0]->output_shape, split)};
  });
  return y;
}

Tensor wide_like(const char* op, const Tensor& like) { return empty(op, like.shape(), DType::fp32); }

// One kernel of flash-attn with its scratch space, outside autograd.
Tensor block_forward(const Tensor& q, const Tensor& k) {
  const Scoped no_grad(runtime().grad_enabled, false);
  return flash_attention(q, k, k, q.size(0), 0, 0);
}

// ms-swift's sequence_parallel/zigzag_ring_attn.py, zigzag_ring_flash_attn_varlen_forward. It returns each step's sum
// and block, which backward works out again and keeps.
std::vector<Tensor> pass_blocks(const Tensor& q, const Tensor& k, Count ranks, bool keeps_steps) {
  std::vector<Tensor> kept;
  std::array<Tensor, 2> present;
  Tensor sum;
  for (Count step = 0; step < ranks; ++step) {
    const bool is_last = step + 1 == ranks;
    const std::array next = {is_last ? Tensor() : empty_like("recv", k), is_last ? Tensor() : empty_like("recv", k)};
    exchange_among(ranks, is_last ? 0 : 2 * k.bytes());
    const Tensor block = block_forward(q, k);
    {
      const Tensor wide = wide_like("to", block);
      if (sum) {
        const std::array terms = {wide_like("sub", block), wide_like("mul", block)};
        sum = wide_like("sub", block);
      } else {
        sum = wide;
      }
    }
    if (keeps_steps) kept.insert(kept.end(), {sum, block});
    present = next;
  }
  kept.push_back(sum);
  return kept;
}

// The same file's zigzag_ring_flash_attn_varlen_backward.
Gradients pass_blocks_backward(const Tensor& q, const Tensor& k, Count ranks) {
  const auto like_all = [&](const char* op, DType dtype) {
    return Gradients{empty(op, q.shape(), dtype), empty(op, k.shape(), dtype), empty(op, k.shape(), dtype)};
  };
  const Gradients buffers = like_all("empty", q.dtype());
  std::vector<Tensor> kept = pass_blocks(q, k, ranks, true);
  Tensor passed_on;
  for (Count step = 1; step < ranks; ++step) {  // lse_grad
    const Tensor earlier = std::exchange(passed_on, wide_like("mul", q));
    kept.push_back(wide_like("mul", q));
    const std::array terms = {wide_like("mul", q), wide_like("mul", q)};
  }
  const Gradients sums = like_all("to", DType::fp32);
  // The keys and values of this step and the next, and their gradients as they are sent and received.
  for (int i = 0; i < 4; ++i) kept.insert(kept.end(), {empty_like("recv", k), wide_like("recv", k)});
  {
    const Tensor narrowed = empty_like("to", q);
    const std::array scratch = {workspace("flash_attention_backward", q.shape(), DType::fp32),
                                workspace("flash_attention_backward", q.shape(), q.dtype()),
                                workspace("flash_attention_backward", q.shape(), q.dtype())};
  }
  return like_all("to", q.dtype());
}

// For the keys and values of a few heads, from all ranks.
Tensor gathered_heads(const Tensor& k, const SequenceParallel& split) {
  return empty("all_gather", {2 * k.size(0), k.size(1) * split.ring_ranks, split.heads_at_once, k.size(3)}, k.dtype());
}

// ring-flash-attn's llama3_flash_attn_varlen.py, llama3_flash_attn_varlen_forward.
Tensor gather_heads(const Tensor& q, const Tensor& k, const SequenceParallel& split) {
  const std::array buffers = {gathered_heads(k, split), gathered_heads(k, split)};
  exchange_among(split.ring_ranks, 2 * k.bytes() * split.ring_ranks);
  const Tensor of_each_head =
      block_forward(q, without_data(k.shape().with(1, k.size(1) * split.ring_ranks), k.dtype()));
  return empty("cat", q.shape(), q.dtype());
}

// The same file's llama3_flash_attn_varlen_backward.
Gradients gather_heads_backward(const Tensor& q, const Tensor& k, const SequenceParallel& split) {
  const std::array buffers = {gathered_heads(k, split), gathered_heads(k, split), gathered_heads(k, split)};
  exchange_among(split.ring_ranks, 4 * k.bytes() * split.ring_ranks);
  const Tensor scattered = empty("reduce_scatter", k.shape().with(2, 2 * split.heads_at_once), k.dtype());
  Gradients grads = {empty_like("empty_like", q), empty_like("empty_like", k), empty_like("empty_like", k)};
  const Shape queries = q.shape().with(2, q.size(2) / k.size(2) * split.heads_at_once);
  const Shape expanded = queries.with(1, q.size(2) == k.size(2) ? 0 : k.size(1) * split.ring_ranks);
  const std::array scratch = {workspace("flash_attention_backward", queries, DType::fp32),
                              workspace("flash_attention_backward", expanded, q.dtype()),
                              workspace("flash_attention_backward", expanded, q.dtype())};
  return grads;
}

// ringmaster's ring/loop.py, varlen_ring_attention. The blocks are gathered, stacked and joined, and joined once more
// by sample.
Tensor gather_all(const Tensor& q, const Tensor& k, const Tensor& v, Count ranks) {
  const auto whole = [&](const Tensor& x) {
    Tensor stacked = clone(exchanged("all_gather", contiguous(x), x.shape().with(1, x.size(1) * ranks), ranks));
    return clone(std::move(stacked));
  };
  const Tensor query = contiguous(q);
  const Tensor key = whole(k);
  const Tensor value = whole(v);
  const std::array joined = {clone(query), clone(key), clone(value)};
  return flash_attention(joined[0], joined[1], joined[2], q.size(0), 0, 0);
}

}  // namespace

Tensor to_own_heads(const Tensor& states, const SequenceParallel& split) {
  const Count ranks = split.head_ranks;
  return all_to_all(states, states.shape().with(1, states.size(1) * ranks).with(2, states.size(2) / ranks), split);
}

Tensor to_own_tokens(const Tensor& states, const SequenceParallel& split) {
  const Count ranks = split.head_ranks;
  return all_to_all(states, states.shape().with(1, states.size(1) / ranks).with(2, states.size(2) * ranks), split);
}

Tensor ring_attention(const Tensor& query, const Tensor& key, const Tensor& value, const SequenceParallel& split) {
  using Ring = SequenceParallel::Ring;
  if (split.ring == Ring::gathers_all) return gather_all(query, key, value, split.ring_ranks);
  const bool passes = split.ring == Ring::passes_blocks;
  // ms-swift zeroes the padding of each first (sequence_parallel.py, SequenceParallel._mask_qkv).
  const auto prepared = [&](const Tensor& x) { return passes ? clone(x) : contiguous(x); };
  const std::array states = {prepared(query), prepared(key), prepared(value)};
  const auto& [q, k, v] = states;
  Tensor output = passes ? empty("to", pass_blocks(q, k, split.ring_ranks, false).back().shape(), q.dtype())
                         : gather_heads(q, k, split);
  on_backward(output, {q, k, v}, {q, k, v, output}, [split, passes](const Node& node, const Tensor&) {
    return passes ? pass_blocks_backward(node.saved[0], node.saved[1], split.ring_ranks)
                  : gather_heads_backward(node.saved[0], node.saved[1], split);
  });
  return output;
}

}  // namespace memplan
