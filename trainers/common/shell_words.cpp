#include "trainers/common/shell_words.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <cctype>
#include <optional>
#include <utility>

#include "support/text.hpp"
#include "trainers/common/shell_arithmetic.hpp"
#include "trainers/common/shell_syntax.hpp"
#include "trainers/common/shell_text.hpp"

namespace memplan {
namespace {

using Words = std::vector<std::string>;

// Variables that are made of each other can double the text at each step.
constexpr std::size_t kLongestWord = 1 << 17;
// Taking a pattern out of a value tries each of its parts.
constexpr std::size_t kLongestMatched = 1 << 9;

enum class Quoting { none, in_default, quotes, document };

struct Piece {
  enum class Kind { plain, quoted, split, end_of_word };

  Kind kind;
  std::string text;
};

// `${NAME#pattern}` and `${NAME%pattern}`, with one sign or two.
std::string without_end(const std::string& value, std::string_view sign, const std::string& pattern) {
  for (std::size_t step = 0; step <= value.size(); ++step) {
    const std::size_t size = sign.size() == 2 ? value.size() - step : step;
    if (sign.front() == '#' && matches(value.substr(0, size), pattern)) return value.substr(size);
    if (sign.front() == '%' && matches(value.substr(value.size() - size), pattern)) {
      return value.substr(0, value.size() - size);
    }
  }
  return value;
}

std::string replaced(const std::string& value, bool is_everywhere, const std::string& pattern, const std::string& by) {
  std::string text;
  for (std::size_t at = 0; at < value.size();) {
    std::size_t size = value.size() - at;
    while (size > 0 && !matches(value.substr(at, size), pattern)) --size;
    text += size > 0 ? by : value.substr(at, 1);
    at += std::max<std::size_t>(size, 1);
    if (size > 0 && !is_everywhere) return text + value.substr(at);
  }
  return text;
}

std::size_t find_unquoted(std::string_view text, char letter) {
  std::size_t at = 0;
  while (at < text.size() && text[at] != letter) at = end_of_part(text, at);
  return at;
}

class Expansion {
 public:
  Expansion(std::string_view word, Quoting quoting, ShellScope& scope) : scope_(scope) {
    const std::size_t start = assignment_length(word);
    if (quoting == Quoting::none && (word.substr(start).starts_with("~/") || word.substr(start) == "~")) {
      add(Piece::Kind::plain, std::string(word.substr(0, start)));
      read("$HOME", Quoting::quotes);
      word.remove_prefix(start + 1);
    }
    read(word, quoting);
  }

  Words words() const {
    Words words;
    bool is_open = false;
    for (const Piece& piece : pieces_) {
      if (piece.kind == Piece::Kind::end_of_word) is_open = false;
      if (piece.kind == Piece::Kind::quoted && !std::exchange(is_open, true)) words.emplace_back();
      bool is_in_unknown = false;
      for (const char letter : piece.text) {
        if (letter >= kUnknownStart && letter <= kUnknownEnd) is_in_unknown = letter != kUnknownEnd;
        if (piece.kind == Piece::Kind::split && !is_in_unknown && (letter == ' ' || letter == '\t' || letter == '\n')) {
          is_open = false;
          continue;
        }
        if (!std::exchange(is_open, true)) words.emplace_back();
        words.back() += letter;
      }
    }
    return words;
  }

  std::string text(bool is_pattern = false) const {
    std::string text;
    for (const Piece& piece : pieces_) {
      if (piece.kind == Piece::Kind::end_of_word) text += ' ';
      for (const char letter : piece.text) {
        const bool is_sign = std::string_view("*?[\\").find(letter) != std::string_view::npos;
        if (is_pattern && is_sign && piece.kind == Piece::Kind::quoted) text += '\\';
        text += letter;
      }
    }
    return text;
  }

 private:
  void add(Piece::Kind kind, const std::string& text) {
    size_ += text.size() + 1;
    if (size_ > kLongestWord) throw ShellError{"it is longer than a command can be"};
    pieces_.push_back({kind, text});
  }

  void add_value(const std::string& value, Quoting quoting) {
    add(quoting >= Quoting::quotes ? Piece::Kind::quoted : Piece::Kind::split, value);
  }

  void read(std::string_view text, Quoting quoting) {
    for (std::size_t at = 0; at < text.size();) {
      const bool is_letter =
          quoting >= Quoting::quotes && (text[at] == '\'' || (text[at] == '"' && quoting == Quoting::document));
      const std::size_t end = is_letter ? at + 1 : end_of_part(text, at);
      read_part(text.substr(at, end - at), quoting, text.substr(end));
      at = end;
    }
  }

  void read_part(std::string_view part, Quoting quoting, std::string_view rest) {
    const bool is_quoted = quoting >= Quoting::quotes;
    const std::string_view within = part.substr(1, part.size() - 2);
    if (part == "$" && !is_quoted && rest.starts_with('\'')) {
      add_value(unknown("$'…'"), quoting);
    } else if (part.size() == 1 || !is_known(part.substr(part.size() - 1))) {
      add(is_quoted                  ? Piece::Kind::quoted
          : quoting == Quoting::none ? Piece::Kind::plain
                                     : Piece::Kind::split,
          std::string(part));
    } else if (part.front() == '\\') {
      const bool escapes = !is_quoted || part.find_first_of(quoting == Quoting::quotes ? "$`\\\"" : "$`\\", 1) == 1;
      if (part[1] != '\n') add(Piece::Kind::quoted, std::string(part.substr(escapes ? 1 : 0)));
    } else if (part.front() == '\'') {
      add(Piece::Kind::quoted, std::string(within));
    } else if (part.front() == '"') {
      if (within.empty()) add(Piece::Kind::quoted, "");
      read(within, Quoting::quotes);
    } else {
      read_expansion(part, quoting);
    }
  }

  void read_expansion(std::string_view part, Quoting quoting) {
    const auto within = [&](std::size_t opening, std::size_t closing) {
      return part.substr(opening, part.size() - opening - closing);
    };
    if (part.starts_with("$((") || part.starts_with("$[")) {
      add_value(number(part[1] == '[' ? within(2, 1) : within(3, 2)), quoting);
    } else if (part.starts_with("$(") || part.starts_with('`')) {
      std::string output = scope_.output_of(within(part.front() == '`' ? 1 : 2, 1));
      while (output.ends_with('\n')) output.pop_back();
      // What a script makes of a variable is named after that variable, since the user can give its value.
      const bool is_commands = first_unknown(output).starts_with(std::string{kUnknownStart} + "$(");
      add_value(is_commands ? unknown(std::string(part)) : output, quoting);
    } else {
      read_parameter(part.starts_with("${") ? within(2, 1) : part.substr(1), std::string(part), quoting);
    }
  }

  std::string number(std::string_view text) {
    return evaluate(Expansion(text, Quoting::quotes, scope_).text(), scope_);
  }

  // Takes the name and any index from the start of `text`.
  Words take_values(std::string_view& text, bool& is_list) {
    const std::size_t digits = std::min(text.find_first_not_of("0123456789"), text.size());
    std::string name(text.substr(0, std::max({name_length(text), digits, std::size_t{1}})));
    text.remove_prefix(name.size());
    std::string index = "0";
    if (name == "@" || name == "*") index = std::exchange(name, "@");
    if (text.starts_with('[')) {
      const std::size_t end = find_unquoted(text, ']');
      index = text.substr(1, end - 1);
      text.remove_prefix(std::min(end + 1, text.size()));
    }
    Words values = scope_.values_of(name);
    is_list = index == "@" || index == "*";
    if (is_list) {
      is_joined_ = index == "*";
      if (values.size() == 1 && is_from_outside(values.front())) values.clear();
      return values;
    }
    const std::optional<std::int64_t> place = as_integer(number(index));
    if (!place || (*place != 0 && !std::ranges::all_of(values, is_known))) return {unknown('$' + name)};
    const std::int64_t at = *place < 0 ? *place + std::ssize(values) : *place;
    return at >= 0 && at < std::ssize(values) ? Words{values[at]} : Words{};
  }

  void read_parameter(std::string_view text, const std::string& written, Quoting quoting) {
    if (text.empty()) throw ShellError{"`${}` names no variable"};
    const bool is_counted = text.size() > 1 && text.front() == '#';
    text.remove_prefix(is_counted ? 1 : 0);
    const std::string name(text.substr(0, name_length(text)));
    bool is_list = false;
    Words values = take_values(text, is_list);
    const bool is_joined = is_joined_;
    const std::size_t colon = text.starts_with(':') ? 1 : 0;
    if (text.find_first_of("-=+?", colon) == colon) {
      if (read_default(name, values, text, quoting)) return;
    } else if (is_counted || !text.empty()) {
      const std::string cause = first_unknown(fmt::format("{}", fmt::join(values, "")));
      if (!cause.empty()) return add_value(unknown(cause), quoting);
      if (is_counted) {
        return add_value(std::to_string(is_list || values.empty() ? values.size() : values[0].size()), quoting);
      }
      for (std::string& value : values) {
        value = (is_list ? std::nullopt : edited(value, text)).value_or(unknown(written));
      }
    }
    if (values.empty() && (!is_list || is_joined)) add_value("", quoting);
    for (const std::string& value : values) {
      if (&value != values.data()) is_joined ? add_value(" ", quoting) : add(Piece::Kind::end_of_word, "");
      add_value(value, quoting);
    }
  }

  // `${NAME:-word}` and its kin. Returns whether the word has taken the place of the values.
  bool read_default(const std::string& name, Words& values, std::string_view text, Quoting quoting) {
    const bool has_colon = text.starts_with(':');
    const char sign = text[has_colon ? 1 : 0];
    const std::string_view word = text.substr(has_colon ? 2 : 1);
    const std::string value = fmt::format("{}", fmt::join(values, " "));
    const bool is_set = !values.empty() && !is_from_outside(value) && !(has_colon && value.empty());
    if (sign == '?' || (is_set && (sign != '+' || (!value.empty() && first_unknown(value) == value)))) return false;
    if (sign == '=') {
      values = {expand_text(word, scope_)};
      scope_.assign(name, values.front());
      return false;
    }
    add_value("", quoting);
    if (sign == '-' || is_set) read(word, quoting >= Quoting::quotes ? Quoting::quotes : Quoting::in_default);
    return true;
  }

  // Empty for a form that is not read.
  std::optional<std::string> edited(std::string value, std::string_view text) {
    if (text == ",,") return lowercase(value);
    if (text == "^^") {
      std::ranges::transform(value, value.begin(), [](unsigned char letter) { return std::toupper(letter); });
      return value;
    }
    const std::string_view sign = text.substr(0, text.size() > 1 && text[1] == text[0] ? 2 : 1);
    if (value.size() > kLongestMatched || sign.find_first_of("#%/") != 0) return std::nullopt;
    text.remove_prefix(sign.size());
    const std::size_t end = sign.front() == '/' ? find_unquoted(text, '/') : text.size();
    const std::string pattern = expand_pattern(text.substr(0, end), scope_);
    if (!is_known(pattern)) return std::nullopt;
    if (sign.front() != '/') return without_end(value, sign, pattern);
    if (text.find_first_of("#%") == 0) return std::nullopt;
    return replaced(value, sign.size() == 2, pattern, expand_text(text.substr(std::min(end + 1, text.size())), scope_));
  }

  ShellScope& scope_;
  std::vector<Piece> pieces_;
  std::size_t size_ = 0;
  bool is_joined_ = false;  // The last list was written with `*`.
};

}  // namespace

std::vector<std::string> expand_word(std::string_view word, ShellScope& scope) {
  if (word.starts_with("<(") || word.starts_with(">(")) return {unknown(std::string(word))};
  return Expansion(word, Quoting::none, scope).words();
}

std::string expand_text(std::string_view word, ShellScope& scope) {
  return Expansion(word, Quoting::none, scope).text();
}

std::string expand_pattern(std::string_view word, ShellScope& scope) {
  return Expansion(word, Quoting::none, scope).text(true);
}

bool matches(const std::string& text, const std::string& pattern) {
  return fnmatch(pattern.c_str(), text.c_str(), 0) == 0;
}

std::string expand_document(std::string_view lines, ShellScope& scope) {
  return Expansion(lines, Quoting::document, scope).text();
}

}  // namespace memplan
