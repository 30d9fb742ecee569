#pragma once

#include "trainers/swift/releases.hpp"

namespace memplan::swift::megatron {

// The defaults that changed between releases (swift/megatron/arguments/megatron_args.py).
class Defaults {
 public:
  explicit Defaults(const Stack& stack) : release_(stack) {}

  bool has_own_loop() const { return since({4}); }  // and no longer calls Megatron-LM's training.py
  bool fuses_loss() const { return has_own_loop(); }
  bool takes_engines_loss() const { return has_own_loop() && !since({4, 3}); }
  bool fuses_rotary() const { return !has_own_loop(); }
  bool cuts_linear_attention() const { return since({4, 1}); }  // Before, it ran transformers' own module.
  bool starts_afresh() const { return has_own_loop(); }
  bool exports_weights() const { return since({3, 12}); }
  bool groups_experts() const { return since({3, 10}); }
  bool cuts_experts() const { return !since({3, 9}); }
  bool drops_padding() const { return since({3, 7}); }
  bool has_lora() const { return since({3, 7}); }
  bool has_offload() const { return since({3, 5}); }

 private:
  bool since(Version version) const { return release_.since(version); }

  Release release_;
};

}  // namespace memplan::swift::megatron
