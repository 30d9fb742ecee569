#include "trainers/swift/families.hpp"

#include <algorithm>

#include "support/text.hpp"
#include "trainers/common/data.hpp"

namespace memplan::swift {

bool has_habit(std::string_view habit, const ModelSpec& model, const Stack* stack) {
  static const Table kTable = trainers_table("swift/families.tsv");
  for (std::size_t row = 0; row < kTable.size(); ++row) {
    if (kTable.cell(row, "habit") != habit) continue;
    if (std::ranges::count(split(kTable.cell(row, "types"), ' '), model.family->type) == 0) continue;
    return stack == nullptr ||
           stack->is_at_least(kTable.cell(row, "library"), parse_version(kTable.cell(row, "since")));
  }
  return false;
}

}  // namespace memplan::swift
