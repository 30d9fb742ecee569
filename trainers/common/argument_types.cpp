#include "trainers/common/argument_types.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <sstream>

#include "support/fields.hpp"
#include "support/secrets.hpp"
#include "support/text.hpp"
#include "support/yaml_scalar.hpp"

namespace memplan {
namespace {

using Type = Argument::Type;

std::string wanted(Type type) {
  switch (type) {
    case Type::flag: return "true or false";
    case Type::whole: return "a whole number";
    case Type::number: return "a number";
    default: return "a value";
  }
}

// hf_argparser.py, string_to_bool.
Json python_bool(const std::string& text) {
  constexpr std::array<std::string_view, 5> kTrue = {"yes", "true", "t", "y", "1"};
  constexpr std::array<std::string_view, 5> kFalse = {"no", "false", "f", "n", "0"};
  if (std::ranges::count(kTrue, lowercase(text)) > 0) return true;
  return std::ranges::count(kFalse, lowercase(text)) > 0 ? Json(false) : Json();
}

// Python's `int` and `float`, which take a plus sign, and underscores between digits.
Json python_number(std::string text, Type type) {
  if (text.starts_with('_') || text.ends_with('_') || text.find("__") != std::string::npos) return {};
  std::erase(text, '_');
  const std::optional<double> number = parse_number(text.substr(text.starts_with('+') ? 1 : 0));
  const bool is_whole = text.find_first_of(".eE") == std::string::npos && std::abs(number.value_or(0)) < 0x1p53;
  if (!number || (type == Type::whole && !is_whole)) return {};
  return is_whole ? Json(static_cast<Count>(*number)) : Json(*number);
}

bool is_of_type(const Json& value, Type type) {
  switch (type) {
    case Type::flag: return value.is_boolean() || value == 0 || value == 1;
    case Type::whole: return value.is_number_integer();
    case Type::number: return value.is_number();

    default: return true;
  }
}

bool is_utf8(const std::string& text) try { return !Json(text).dump().empty(); } catch (const Json::type_error&) {
  return false;
}

}  // namespace

Json parse_argument(const std::string& key, const std::string& text, const KeyTable& keys, const std::string& where) {
  const std::span<const Argument> arguments = keys.arguments(key);
  // Megatron's keys and unknown ones have no type here.
  if (arguments.empty()) {
    const Json typed = typed_scalar(text);
    return typed.is_number() || lowercase(text) == "true" || lowercase(text) == "false" ? typed : Json(text);
  }
  const Type type = arguments.back().type;
  if (type > Type::number) return text;
  if (const Json value = type == Type::flag ? python_bool(text) : python_number(text, type); !value.is_null()) {
    return value;
  }
  // The user's shell fills it in.
  if (text.find('$') != std::string::npos && type != Type::flag && !keys.moves_memory(key)) return text;
  throw InputError(fmt::format("{} {}: write {}", where, shown_value(key, text), wanted(type)));
}

Document with_parsed_text(Document train, const KeyTable& keys) {
  const Document given = train;
  for (const auto& [key, value] : given.root().items()) {
    if (!value.is_string() || keys.arguments(key).empty()) continue;
    train.set(key, parse_argument(key, value.get<std::string>(), keys, given.source() + ": " + key + ':'));
  }
  return train;
}

void check_types(const Document& train, const KeyTable& keys) {
  const Fields fields(train);
  for (const auto& [key, value] : train.root().items()) {
    const std::span<const Argument> arguments = keys.arguments(key);
    // Trainer.train takes `true` for the last checkpoint.
    if (value.is_boolean() && key == "resume_from_checkpoint") continue;
    if (value.is_boolean() && !arguments.empty() && arguments.back().type == Type::text) {
      fields.fail(key, "YAML reads this word as true or false; put it in quotes");
    }
    if (!keys.moves_memory(key)) continue;
    const Json unquoted = value.is_string() ? typed_scalar(value.get<std::string>()) : value;
    const Type untyped = unquoted.is_boolean() ? Type::flag : unquoted.is_number() ? Type::number : Type::any;
    const Argument argument = arguments.empty() ? Argument{.type = untyped, .is_optional = true} : arguments.back();
    if (value.is_null() && !argument.is_optional) {
      fields.fail(key, "has no value, which the trainer takes for None and not for its default; write " +
                           wanted(argument.type));
    }
    if (value.is_null() || is_of_type(value, argument.type)) continue;

    fields.fail(key, fmt::format("{}write {}{}", value.is_string() ? "the trainer takes this for text; " : "",
                                 wanted(argument.type), unquoted != value ? ", without quotes" : ""));
  }
}

void check_syntax(const Document& config) {
  const std::string text(config.original_yaml());
  if (text.find('\0') != std::string::npos || !is_utf8(text)) {
    throw InputError(config.source() + ": the trainer reads only UTF-8; save the file in that encoding");
  }
  std::istringstream lines(text);
  Count number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    if (line.find('\t') < line.find_first_of("#\"'")) {
      throw InputError(fmt::format("{}: line {} has a tab, which the trainer's YAML reader refuses; use spaces",
                                   config.source(), number));
    }
  }
  const Fields fields(config);
  for (const std::string& key : fields.keys()) {
    const auto is_allowed = [](unsigned char letter) {
      return std::isalnum(letter) != 0 || letter == '_' || letter == '-';
    };
    if (!key.empty() && std::ranges::all_of(key, is_allowed)) continue;
    fields.fail(key,
                "a key has only letters, digits and underscores; write `key: value`, with a plain colon and a space");
  }
}

}  // namespace memplan
