#include "simulator/models/further_tokens.hpp"

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/views.hpp"

namespace memplan {

FurtherTokens::FurtherTokens(Module& parent, const ModelSpec& spec, const Embedding& embedding)
    : Module(parent, "mtp"),
      spec_(spec),
      embedding_(spec.share.has_embedding ? &embedding
                                          : make<Embedding>("embedding", spec.vocabulary, spec.hidden_size)),
      norm_(make<Norm>("norm", spec.hidden_size, spec.final_norm, LigerParts(), true)) {
  for (Count i = 0; i < spec.head.further_tokens; ++i) {
    projections_.push_back(make<Linear>("eh_proj", 2 * spec.hidden_size, spec.hidden_size / spec.share.tensor));
  }
}

std::vector<Tensor> FurtherTokens::operator()(const Batch& batch, const Tensor& hidden) const {
  std::vector<Tensor> results;
  for (const Linear* projection : projections_) {
    Tensor x = exchanged("reduce_scatter", (*embedding_)(batch.input_ids), hidden.shape(), spec_.share.sequence);
    x = (*projection)(cat({(*norm_)(x), (*norm_)(results.empty() ? hidden : results.back())}));
    results.push_back((*norm_)(exchanged("all_gather", x, hidden.shape(), spec_.share.tensor)));
  }
  return results;
}

}  // namespace memplan
