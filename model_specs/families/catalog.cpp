#include "model_specs/families/catalog.hpp"

#include <algorithm>
#include <cctype>

#include "model_specs/data/data.hpp"
#include "model_specs/families/model_config.hpp"
#include "support/document.hpp"
#include "support/errors.hpp"
#include "support/table.hpp"
#include "support/text.hpp"

namespace memplan {
namespace {

// Fine-tuned variants share their base model's dimensions. Numbers stay apart: Llama-3-21B is not Llama-3.2-1B.
std::string catalog_key(const std::string& name) {
  constexpr std::array<std::string_view, 8> kVariants = {"meta", "instruct", "chat", "base",
                                                         "hf",   "it",       "pt",   "thinking"};
  std::string words = lowercase(name);
  std::ranges::replace_if(
      words, [](unsigned char letter) { return std::isalnum(letter) == 0; }, ' ');
  const auto is_digit = [](unsigned char letter) { return std::isdigit(letter) != 0; };
  std::string key;
  for (const std::string& word : split(words, ' ')) {
    const bool names_form = word == "hf" && key.starts_with("internvl");  // Without it, that model has its own code.
    if (word.empty() || (std::ranges::count(kVariants, word) > 0 && !names_form)) continue;
    if (!key.empty() && is_digit(key.back()) && is_digit(word.front())) key += '.';
    key += word;
  }
  return key;
}

bool has_name(const Table& table, std::size_t row, const std::string& key) {
  return catalog_key(table.cell(row, "name")) == key ||
         std::ranges::count(split(table.cell(row, "aliases"), ' '), key, catalog_key) > 0;
}

ModelSpec catalog_model(const Table& table, std::size_t row) {
  Warnings none;
  ModelSpec model = read_model(Document::parse_json(table.cell(row, "config"), "catalog"), "", none);
  model.name = table.cell(row, "name");
  return model;
}

}  // namespace

std::vector<ModelSpec> catalog_models() {
  const Table table = data_table("models.tsv");
  std::vector<ModelSpec> models;
  for (std::size_t row = 0; row < table.size(); ++row) models.push_back(catalog_model(table, row));
  return models;
}

std::vector<std::string> catalog_names() { return data_table("models.tsv").column("name"); }

std::optional<ModelSpec> find_in_catalog(const std::string& name, const std::string& owner) {
  static const Table kTable = data_table("models.tsv");
  const std::string wanted = catalog_key(name);
  for (std::size_t row = 0; row < kTable.size() && !wanted.empty(); ++row) {
    const bool is_owners =
        owner.empty() || std::ranges::count(split(kTable.cell(row, "owners"), ' '), lowercase(owner), lowercase) > 0;
    if (is_owners && has_name(kTable, row, wanted)) return catalog_model(kTable, row);
  }
  return std::nullopt;
}

std::string hub_id_of(const std::string& name) {
  const Table table = data_table("models.tsv");
  const std::string lower = lowercase(name);
  for (std::size_t row = 0; row < table.size(); ++row) {
    if (!has_name(table, row, catalog_key(name))) continue;
    for (const std::string& entry : split(table.cell(row, "hub_ids"), ' ')) {
      if (lowercase(entry).starts_with(lower + '=')) return entry.substr(name.size() + 1);
    }
    // A model that another owner has distilled starts with that owner's name.
    const std::vector<std::string> owners = split(table.cell(row, "owners"), ' ');
    const auto own = std::ranges::find_if(owners, [&](const std::string& owner) {
      return lower.starts_with(lowercase(owner.substr(0, owner.find('-'))));
    });
    return (own == owners.end() ? owners.front() : *own) + '/' + name;
  }
  return "";
}

}  // namespace memplan
