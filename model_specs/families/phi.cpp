// transformers/models/phi3/modeling_phi3.py, which Phi-4 uses too. It is Mistral with joint projections.

#include "model_specs/families/mistral.hpp"
#include "model_specs/families/registry.hpp"

namespace memplan {
namespace {

constexpr VersionLimits kVersions{.computes_rotary_tables_since = {4, 45},
                                  .shares_rotary_tables_since = {4, 45},
                                  .keeps_16_bit_logits_since = {4, 46},
                                  .calls_attention_functions_since = {4, 48},
                                  .flash_takes_grouped_heads_since = {4, 48},
                                  .layers_checkpoint_themselves_since = {4, 53}};

ModelSpec phi3(const Fields& config) {
  ModelSpec model = read_mistral(config, Projections::sliced, config.number("resid_pdrop", 0, 0, 1));
  model.rotary.kind = Rotary::Kind::partial;
  model.names.gate_up = "gate_up_proj";
  return model;
}

}  // namespace

std::vector<Family> phi_families() {
  return {{.type = "phi3",
           .first_release = {4, 41},
           .read = phi3,
           .versions = kVersions,
           .ecosystem = {.liger = kWholeLiger}}};
}

}  // namespace memplan
