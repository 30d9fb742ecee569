#include "simulator/strategies/casts.hpp"

#include <set>

#include "simulator/models/experts.hpp"
#include "simulator/strategies/tuning.hpp"

namespace memplan {
namespace {

bool is_part(Cast::Of part, const Parameter& parameter, const CausalLm& model) {
  const std::string& name = parameter.name;
  switch (part) {
    case Cast::Of::all: return true;
    case Cast::Of::all_but_embeddings_and_head:
      return !is_part(Cast::Of::embeddings, parameter, model) && !is_part(Cast::Of::head, parameter, model);
    case Cast::Of::norms: return mentions_any(name, {"norm"});
    case Cast::Of::embeddings: return name.starts_with(model.embed_tokens->name());
    case Cast::Of::head:
      return name.starts_with(model.lm_head->name()) || &parameter == model.lm_head->own_parameters().front();
    case Cast::Of::routers: return mentions_any(name, {".gate.weight"});
    case Cast::Of::adapters: return mentions_any(name, {"lora_A", "lora_B", "lora_embedding_"});
    case Cast::Of::trainable: break;
  }
  return parameter.is_trainable();
}

}  // namespace

std::vector<Parameter*> parameters_of(Cast::Of part, const CausalLm& model) {
  std::set<int> packed;
  for (const Linear* layer : model.all<Linear>()) {
    if (layer->quantized) packed.insert(layer->weight().impl()->parameter);
  }
  for (SparseMoe* block : model.all<SparseMoe>()) {
    for (const auto weight : {SparseMoe::Weight::gate_up, SparseMoe::Weight::down}) {
      if (block->quantized(weight)) packed.insert(block->tensor_of(weight).impl()->parameter);
    }
  }
  std::vector<Parameter*> found = model.parameters();
  std::erase_if(found, [&](const Parameter* parameter) {
    return packed.contains(parameter->index()) || !is_part(part, *parameter, model);
  });
  return found;
}

}  // namespace memplan
