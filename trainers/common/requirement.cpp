#include "trainers/common/requirement.hpp"

#include <algorithm>

#include "model_specs/versions/version.hpp"
#include "support/text.hpp"

namespace memplan {

Requirement::Requirement(const std::string& specifiers) {
  for (const std::string& specifier : split(specifiers, ',')) {
    if (specifier.starts_with(">=")) least_ = specifier.substr(2);
    if (specifier.starts_with("<=")) most_ = specifier.substr(2);
    if (specifier.starts_with("==")) least_ = most_ = specifier.substr(2);
    if (specifier.starts_with("!=")) excluded_.push_back(specifier.substr(2));
  }
}

bool Requirement::accepts(const std::string& version) const {
  const auto excludes = [&](const std::string& excluded) {
    Version own = parse_version(version);
    if (excluded.ends_with('*')) own.back() = 0;
    return own == parse_version(excluded);
  };
  return nearest_to(version) == version && std::ranges::none_of(excluded_, excludes);
}

std::string Requirement::nearest_to(const std::string& version) const {
  if (parse_version(version) < parse_version(least_)) return least_;
  return has_upper_bound() && parse_version(version) > parse_version(most_) ? most_ : version;
}

}  // namespace memplan
