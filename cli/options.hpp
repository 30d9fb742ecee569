#pragma once

#include <string>
#include <vector>

#include "model_specs/job/request.hpp"
#include "planner/compare.hpp"
#include "support/host.hpp"

namespace memplan {

enum class Command { explore, check, plan, compare, diagnose, models, devices, help };

struct Options {
  Command command = Command::check;
  Request request;
  std::string model;  // to explore
  std::optional<TuningMethod> method;
  Constraints constraints;
  Market market;
  std::vector<std::string> compared;  // the devices, as they were named
  std::string log;                    // `-` for standard input
  bool json = false;
  bool csv = false;
  std::string out;
  std::string html;
  std::string snapshot;
  std::string dot;
  std::string help;  // or the version, if that is what was asked for
};

Options parse_options(const std::vector<std::string>& arguments, const Host& host);

}  // namespace memplan
