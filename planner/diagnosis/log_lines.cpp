#include "planner/diagnosis/log_lines.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>

#include "support/text.hpp"

namespace memplan {
namespace {

constexpr std::string_view kDigits = "0123456789";

std::string_view without_last_number(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kDigits) + 1);
}

bool is_in_name(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_'; }

// The Trainer's own bars have no label, and some subclasses give them one.
LabelledBar::Task task_of(std::string_view before_bar) {
  using enum LabelledBar::Task;
  constexpr auto kLabels =
      std::to_array<std::pair<std::string_view, LabelledBar::Task>>({{"train:", training},
                                                                     {"training:", training},
                                                                     {"steps:", training},
                                                                     {"val:", evaluation},
                                                                     {"evaluate:", evaluation},
                                                                     {"evaluating:", evaluation},
                                                                     {"evaluation:", evaluation},
                                                                     {"checkpointshards:", loading},
                                                                     {"loadingweights:", loading}});
  if (before_bar.ends_with("::")) before_bar.remove_suffix(1);  // The label has a colon of its own.
  for (const auto& [label, task] : kLabels) {
    if (before_bar.ends_with(label)) return task;
  }
  const bool has_label = before_bar.size() > 1 && before_bar.ends_with(':') &&
                         kDigits.find(before_bar[before_bar.size() - 2]) == std::string_view::npos;
  return has_label ? other : unlabelled;
}

}  // namespace

std::optional<Count> number_at_start(std::string_view text) {
  int number = 0;
  return std::from_chars(text.data(), text.data() + text.size(), number).ec == std::errc()
             ? std::optional<Count>(number)
             : std::nullopt;
}

// tqdm's `4%||128/2985[1:32:42<33:59:01,42.82`.
std::optional<LabelledBar> bar_at_end(std::string_view text) {
  const std::size_t bracket = text.rfind('[');
  if (bracket == std::string_view::npos) return std::nullopt;
  text = text.substr(0, bracket);
  const std::string_view to_slash = without_last_number(text);
  if (!to_slash.ends_with('/')) return std::nullopt;
  const std::string_view bar = without_last_number(to_slash.substr(0, to_slash.size() - 1));
  const std::optional<Count> done = number_at_start(text.substr(bar.size()));
  const std::optional<Count> total = number_at_start(text.substr(to_slash.size()));
  if (!done || !total || *done > *total) return std::nullopt;
  const std::size_t percent = bar.rfind("%|");
  return LabelledBar{task_of(percent == std::string_view::npos ? "" : without_last_number(bar.substr(0, percent))),
                     {*done, *total}};
}

std::string date_in(std::string_view text, bool is_last) {
  constexpr std::string_view kForm = "2000-00-00-";
  const auto matches = [](char letter, char form) {
    return form == '0' ? letter >= '0' && letter <= '9' : letter == form;
  };
  const auto found = is_last ? std::find_end(text.begin(), text.end(), kForm.begin(), kForm.end(), matches)
                             : std::search(text.begin(), text.end(), kForm.begin(), kForm.end(), matches);
  return found == text.end() ? "" : std::string(found, found + kForm.size() - 1);
}

bool names_data(std::string_view rest_of_name) {
  constexpr auto kWords = std::to_array<std::string_view>({"_input", "_output", "_batch", "_prediction"});
  return std::ranges::any_of(kWords, [&](std::string_view word) { return rest_of_name.starts_with(word); });
}

// Python ends a traceback with `SomeError: message`, or with the name alone on its line. Typed by hand, the colon may
// be a full-width one, which is not read. A notebook also has the name in the heading of its traceback.
std::optional<std::string> exception_at(std::string_view before, std::string_view from) {
  const auto start = std::find_if_not(before.rbegin(), before.rend(), is_in_name).base();
  const std::string text = std::string(start, before.end()) + std::string(from);
  const std::string_view line = std::string_view(text).substr(0, text.find('\n'));
  const std::string_view lead(before.begin(), start);
  const bool starts_line = lead.ends_with('\n');
  std::string_view name(line.begin(), std::ranges::find_if_not(line, is_in_name));
  constexpr std::string_view kError = "Error";
  if (starts_line && !line.substr(name.size()).starts_with(':') && name.find(kError) != std::string_view::npos) {
    name = name.substr(0, name.rfind(kError) + kError.size());
  }
  const bool has_prefix = name.size() > kError.size();
  if (!(has_prefix && name.ends_with(kError)) && !name.ends_with("Exception") && name != "OutOfResources") {
    return std::nullopt;
  }
  const std::string_view rest = line.substr(name.size());
  if (lead.ends_with("except ")) return std::nullopt;
  if (rest.starts_with(':') || (rest.empty() && starts_line)) return std::string(line);
  const std::string_view message = trimmed(rest);
  const bool is_sentence = starts_line && !message.empty() && std::isupper(static_cast<unsigned char>(message[0])) != 0;
  if (!is_sentence || message.starts_with("Traceback")) return std::nullopt;
  return std::string(name) + ": " + std::string(message);
}

// Python writes `line 9, in f`, rich `a.py:9 in f`, and notebooks `a.py in f` or `a.py:9, in Class.f`.
bool starts_word_of_function(std::string_view before, std::string_view word) {
  if (!word.starts_with('_') && !before.ends_with('_') && !before.empty() && is_in_name(before.back())) return false;
  std::string_view lead = before.substr(0, before.find_last_of(" \n") + 1);
  const auto is_in_dotted_name = [](char letter) { return is_in_name(letter) || letter == '.'; };
  constexpr std::string_view kIn = " in ";
  if (!lead.ends_with(kIn) || !std::ranges::all_of(before.substr(lead.size()), is_in_dotted_name)) return false;
  lead.remove_suffix(kIn.size());
  return lead.ends_with(',') || lead.ends_with(".py") || without_last_number(lead).ends_with(".py:");
}

// A script's own line, such as `step 120 | loss 1.5`, `iter 120: loss 1.5` or `Step [120/900], Loss: 1.5`.
std::optional<Count> step_of_loss(std::string_view before, std::string_view after) {
  constexpr std::string_view kMarks = " :='\"[(";
  const auto skip_marks = [&](std::string_view text) {
    return text.substr(std::min(text.find_first_not_of(kMarks), text.size()));
  };
  const std::string_view loss = skip_marks(after);
  const std::size_t point = loss.find_first_not_of(kDigits);
  if (point == 0 || point == std::string_view::npos || loss[point] != '.') return std::nullopt;
  const std::string line = lowercase(before.substr(before.rfind('\n') + 1));
  for (const std::string_view word : {"step", "iteration", "iter"}) {
    const std::size_t at = line.find(word);
    if (at == std::string::npos) continue;
    if (const auto step = number_at_start(skip_marks(std::string_view(line).substr(at + word.size())))) return step;
  }
  return std::nullopt;
}

// `PyTorch version: 2.4.0` in a report of the environment, or a line of `pip list` or `pip freeze`. A requirement or a
// hint to install a version looks like neither.
std::optional<std::string> version_at(std::string_view before, std::string_view after) {
  const std::size_t digit = after.find_first_of(kDigits);
  if (digit == std::string_view::npos || (!before.empty() && (is_in_name(before.back()) || before.back() == '-'))) {
    return std::nullopt;
  }
  const std::string_view gap = after.substr(0, digit);
  const std::string words = squeezed(gap);
  const bool is_labelled = (words == "version" || words == "versiongpu" || words == "info" || words == "infoversion") &&
                           (gap.find_first_of(":,") != std::string_view::npos || gap.ends_with(".. "));
  const bool is_listed =
      trimmed(gap) == ":" || ((before.empty() || before.back() == '\n') && (trimmed(gap).empty() || gap == "=="));
  if (gap.find_first_of("<>\n") != std::string_view::npos || !(is_labelled || is_listed)) return std::nullopt;
  const std::string_view rest = after.substr(digit);
  std::string version(rest.begin(), std::ranges::find_if(rest, [](char at) { return !is_in_name(at) && at != '.'; }));
  while (version.ends_with('.')) version.pop_back();
  return std::ranges::count(version, '.') >= 2 ? std::optional(version) : std::nullopt;
}

bool follows_from_another(std::string_view exception) {
  constexpr auto kEchoes = std::to_array<std::string_view>(
      {"childfailederror", "calledprocesserror", "signalexception", "brokenpipe", "eoferror", "connectionreset",
       "connectionclosed", "ncclremoteerror", "remoteprocessexited", "communicatorwasaborted", "watchdog",
       "sockettimeout", "exitedunexpectedly", "abruptlydied", "streamsynchronizefailed", "seerootcause"});
  const std::string text = squeezed(exception);
  return std::ranges::any_of(kEchoes, [&](std::string_view echo) { return text.find(echo) != std::string::npos; });
}

}  // namespace memplan
