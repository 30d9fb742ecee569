#include "trainers/common/shell_state.hpp"

#include "trainers/common/shell_text.hpp"

namespace memplan {

void ShellState::merge(const ShellState& other) {
  if (!other.is_reached) return;
  if (!is_reached) {
    *this = other;
    return;
  }
  const auto forget = [&](const std::string& name) { variables[name] = {unknown('$' + name)}; };
  for (const auto& [name, values] : variables) {
    const auto others = other.variables.find(name);
    const bool is_same = others != other.variables.end() && others->second == values;
    if (!is_same || exported.contains(name) != other.exported.contains(name)) forget(name);
  }
  for (const auto& [name, values] : other.variables) {
    if (!variables.contains(name)) forget(name);
  }
  exported.insert(other.exported.begin(), other.exported.end());
  misses_variables |= other.misses_variables;
}

std::size_t ShellState::bytes() const {
  std::size_t sum = 0;
  for (const auto& [name, values] : variables) {
    sum += sizeof(std::string) + name.size();
    for (const std::string& value : values) sum += sizeof(std::string) + value.size();
  }
  return sum;
}

}  // namespace memplan
