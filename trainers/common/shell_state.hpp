#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

namespace memplan {

// What the commands of a shell pass on to each other.
struct ShellState {
  // An unset variable has no values. One that is absent may have been set outside.
  std::map<std::string, std::vector<std::string>> variables;
  std::set<std::string> exported;
  std::string folder;
  bool exports_all = false;
  bool misses_variables = false;  // A file that could not be read may have set any.
  bool is_reached = true;         // False after `exit`, `break` and the like.

  bool operator==(const ShellState&) const = default;

  // Keeps what holds on both of two ways to the same command, and makes the rest unknown.
  void merge(const ShellState& other);

  std::size_t bytes() const;
};

}  // namespace memplan
