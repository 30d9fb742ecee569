#include "support/fields.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "support/errors.hpp"
#include "support/secrets.hpp"
#include "support/text.hpp"

namespace memplan {
namespace {

std::string as_text(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

const Json* Fields::find(const std::string& key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

std::vector<std::string> Fields::keys() const {
  std::vector<std::string> keys;
  for (const auto& entry : object_->items()) keys.push_back(entry.key());
  return keys;
}

bool Fields::mentions(const std::string& key) const { return object_->contains(key); }

bool Fields::is_section(const std::string& key) const { return has(key) && find(key)->is_object(); }

bool Fields::is_list(const std::string& key) const { return has(key) && find(key)->is_array(); }

bool Fields::is_auto(const std::string& key) const { return text(key) == "auto"; }

bool Fields::is_active(const std::string& key) const {
  if (!has(key) || find(key)->empty()) return false;
  const std::string word = lowercase(text(key));
  return !word.empty() && word != "false" && word != "none" && word != "no" && parse_number(word) != 0.0;
}

bool Fields::flag(const std::string& key, bool fallback) const {
  if (!has(key)) return fallback;
  const std::string word = lowercase(text(key));
  if (word == "true" || word == "1") return true;
  if (word == "false" || word == "0") return false;
  fail(key, "write true or false");
}

double Fields::number(const std::string& key, double fallback, double least, double most) const {
  if (!has(key)) return fallback;
  const std::optional<double> number = parse_number(text(key));
  if (!number || *number < least || *number > most) fail(key, fmt::format("write a number from {} to {}", least, most));
  return *number;
}

Count Fields::count(const std::string& key, Count fallback, Range range) const {
  if (!has(key)) return fallback;
  const std::optional<double> number = parse_number(text(key));
  if (!number || *number != std::floor(*number) || *number < static_cast<double>(range.least) ||
      *number > static_cast<double>(range.most)) {
    fail(key, fmt::format("write a whole number from {} to {}", range.least, range.most));
  }
  return static_cast<Count>(*number);
}

Count Fields::required_count(const std::string& key, Range range) const {
  if (!has(key)) fail(key, "missing; add it");
  return count(key, 0, range);
}

std::string Fields::text(const std::string& key, const std::string& fallback) const {
  return has(key) ? as_text(*find(key)) : fallback;
}

std::vector<std::string> Fields::list(const std::string& key, const std::string& fallback) const {
  std::vector<std::string> items;
  if (has(key) && find(key)->is_array()) {
    for (const Json& item : *find(key)) items.push_back(as_text(item));
  } else {
    items = split(text(key, fallback), ',');
  }
  std::erase(items, "");
  return items;
}

std::string Fields::choice(const std::string& key, const std::vector<std::string>& options) const {
  std::string word = text(key, options.front());
  if (has(key) && find(key)->is_boolean()) word = flag(key) ? "yes" : "no";
  if (std::find(options.begin(), options.end(), word) == options.end()) {
    fail(key, fmt::format("not among the values that are modelled, which are {}", fmt::join(options, ", ")));
  }
  return word;
}

Fields Fields::section(const std::string& key) const {
  static const Json kEmpty = Json::object();
  if (has(key) && !is_section(key)) fail(key, "write a section in braces");
  return {has(key) ? *find(key) : kEmpty, prefix_ + key + '.'};
}

Document Fields::section_as_document(const std::string& key) const { return {*section(key).object_, prefix_ + key}; }

std::string Fields::describe(const std::string& key) const {
  constexpr std::size_t kLongestShown = 120;
  // A line without a space after its colon is all one key.
  const std::string name = holds_secret(key) ? key.substr(0, key.find_first_of(":=")) : key.substr(0, kLongestShown);
  return prefix_ + name +
         (has(key) && !is_section(key) ? ": " + shown_value(key, text(key)).substr(0, kLongestShown) : "");
}

void Fields::fail(const std::string& key, std::string_view cause_and_fix) const {
  throw InputError(fmt::format("{}: {}", describe(key), cause_and_fix));
}

}  // namespace memplan
