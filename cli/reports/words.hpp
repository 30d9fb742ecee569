#pragma once

#include <fmt/format.h>

#include <string>

#include "model_specs/job/job.hpp"
#include "simulator/tensors/recording.hpp"

// What the text reports share.
namespace memplan {

// Users' text cannot break a line, or steer the terminal.
std::string printable(std::string text);

template <typename... Arguments>
std::string line(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  return printable(fmt::format(format, std::forward<Arguments>(arguments)...)) + '\n';
}

std::string gib(Bytes bytes);
std::string in_units(Bytes bytes);
const char* in_words(Phase phase);
const char* in_words(Role role);
std::string grouped(Count number);
std::string roughly(double number);  // to three digits

std::string back_end_in_words(const Job& job);

// The settings that a plan chooses.
std::string in_short(const Job& job);

}  // namespace memplan
