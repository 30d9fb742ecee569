#pragma once

#include <span>
#include <string>
#include <vector>

#include "model_specs/job/request.hpp"
#include "trainers/common/shell.hpp"
#include "trainers/common/transformers_trainer.hpp"

namespace memplan {

// The one among a shell's commands that trains. `line` chooses among several, unless it is 0.
ShellCommand find_job(ShellReading& reading, std::size_t line);

// A program's arguments without unknown parts. Those that memory depends on are refused, unless the request's own
// settings replace them.
std::vector<std::string> settled_arguments(std::span<const std::string> words, const TransformersTrainer& trainer,
                                           Request& request);

// Names the word's first unknown part, and how to supply it. `setting` is the one that it belongs to, if any.
[[noreturn]] void refuse_unknown(const std::string& word, const std::string& setting);

}  // namespace memplan
