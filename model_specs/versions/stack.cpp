#include "model_specs/versions/stack.hpp"

#include <nlohmann/json.hpp>

#include "model_specs/data/data.hpp"
#include "support/table.hpp"
#include "support/text.hpp"

namespace memplan {
namespace {

std::vector<std::string> versions_in(const Table& table, const std::string& library) {
  for (std::size_t row = 0; row < table.size(); ++row) {
    if (table.cell(row, "library") == library) return split(table.cell(row, "versions"), ' ');
  }
  return {};
}

}  // namespace

const std::vector<Versions>& contemporary_releases() {
  static const std::vector<Versions> kRows = [] {
    const Table table = data_table("releases.tsv");
    std::vector<Versions> rows(table.size());
    for (std::size_t row = 0; row < rows.size(); ++row) table.row(row).root().get_to(rows[row]);
    return rows;
  }();
  return kRows;
}

Stack pinned(Stack stack, const Versions& versions, const ModelSpec& model) {
  for (const auto& [library, version] : versions) {
    stack.known.insert(library);
    if (version == kNotInstalled) {
      stack.missing.insert(library);
      if (!contemporary_releases().front().contains(library)) stack.versions.erase(library);
    } else {
      stack.missing.erase(library);
      stack.versions[library] = version;
    }
  }
  stack.versions.emplace("torch_npu", stack.versions.at("torch"));
  stack.behaviour = behaviour_of(stack, model);
  return stack;
}

std::vector<std::string> traced_releases(const std::string& library) {
  static const Table kTraced = data_table("traced.tsv");
  return versions_in(kTraced, library);
}

std::vector<std::string> alternative_releases(const std::string& library) {
  static const Table kAlternatives = data_table("alternatives.tsv");
  return versions_in(kAlternatives, library);
}

}  // namespace memplan
