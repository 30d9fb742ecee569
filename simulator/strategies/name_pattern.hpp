#pragma once

#include <regex>
#include <string>

#include "model_specs/job/setting.hpp"

namespace memplan {

// A user's regular expression over the names of modules or parameters. A bad one is a SettingError.
class NamePattern {
 public:
  NamePattern(const std::string& text, Setting setting);

  bool matches(const std::string& name) const { return std::regex_match(name, expression_); }
  bool is_found_in(const std::string& name) const { return std::regex_search(name, expression_); }

 private:
  std::regex expression_;
};

}  // namespace memplan
