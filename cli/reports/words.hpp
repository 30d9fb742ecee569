#pragma once

#include <fmt/format.h>

#include <string>

#include "model_specs/job/job.hpp"
#include "model_specs/job/settings.hpp"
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

std::string percent(double share);
std::string as_speed(double ratio);  // against something else
std::string duration(double seconds);
std::string devices_in_words(Count count, const std::string& name);
const char* in_words(TuningMethod method);
// How far the speeds may be off.
std::string speed_caveat();

std::string back_end_in_words(const Job& job);

// The settings that a plan chooses.
std::string in_short(const Job& job);

}  // namespace memplan
