#pragma once

#include <memory>

#include "simulator/strategies/tuned_model.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {

// The hooks of one micro-step, for its forward and its backward pass. Null unless the job offloads its activations.
// They keep the last node that got a tensor back in `last_node`, and with it the leaves below, into the next step.
std::shared_ptr<SavedTensorHooks> make_activation_offload(const Job& job, const TunedModel& model,
                                                          Ref<Node>& last_node);

}  // namespace memplan
