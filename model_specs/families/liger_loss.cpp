#include "model_specs/families/liger_loss.hpp"

namespace memplan {

// For these, liger_kernel/transformers/monkey_patch.py replaces the modeling file's `CrossEntropyLoss`, which
// transformers' shared loss function does not use.
bool takes_liger_cross_entropy(const Family& family) {
  return family.type != "mistral" && family.type != "qwen2_vl" && family.type != "qwen2_5_vl";
}

}  // namespace memplan
