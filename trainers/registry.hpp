#pragma once

#include <string>
#include <vector>

#include "model_specs/job/request.hpp"
#include "model_specs/job/sources.hpp"
#include "support/document.hpp"
#include "support/host.hpp"

namespace memplan {

class TransformersTrainer;

// The first is the default.
const std::vector<const TransformersTrainer*>& trainers();
std::vector<std::string> trainer_ids();

// The trainer with this id. Without one, it is the one that has most of the keys to itself, or else the default.
// ms-swift has two programs, between which the command or the keys choose.
const TransformersTrainer& likeliest_trainer(const std::string& id, const Document& train = {},
                                             const std::string& command = "");

// The config with the command line's settings, before any trainer has looked at it.
Document read_settings(const Request& request, const Host& host);

// Reads all that the request names, as its trainer would.
Sources read_sources(const Request& request, const Host& host);

}  // namespace memplan
