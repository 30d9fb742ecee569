#pragma once

#include <string>
#include <vector>

namespace memplan {

// The versions of one library that a package accepts, as its metadata writes them: `>=4.45.0,<=4.52.4,!=4.46.*`.
// A bound must be a release that is accepted, so a table writes `<=5.19.0` for `<5.20`.
class Requirement {
 public:
  explicit Requirement(const std::string& specifiers = "");

  bool accepts(const std::string& version) const;
  bool has_upper_bound() const { return !most_.empty(); }
  std::string nearest_to(const std::string& version) const;  // within its bounds

 private:
  std::string least_;
  std::string most_;
  std::vector<std::string> excluded_;
};

}  // namespace memplan
