#include "trainers/common/families.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "support/errors.hpp"
#include "support/text.hpp"
#include "trainers/common/data.hpp"

namespace memplan {

bool lists_family(const Table& table, std::string_view habit, const ModelSpec& model) {
  for (std::size_t row = 0; row < table.size(); ++row) {
    if (table.cell(row, "habit") != habit) continue;
    if (std::ranges::count(split(table.cell(row, "types"), ' '), model.family->type) > 0) return true;
  }
  return false;
}

void require_classifier(const ModelSpec& model) {
  static const Table kTable = trainers_table("common/families.tsv");
  if (!lists_family(kTable, "no_classifier", model)) return;
  throw InputError(
      fmt::format("{}: transformers has no classifier for {} models, so this trainer cannot make a reward model of it",
                  model.name, model.family->type));
}

}  // namespace memplan
