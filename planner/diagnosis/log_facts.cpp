#include "planner/diagnosis/log_facts.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <unordered_map>

#include "model_specs/families/family.hpp"
#include "model_specs/families/registry.hpp"
#include "planner/diagnosis/allocator_message.hpp"
#include "planner/diagnosis/log_lines.hpp"
#include "planner/diagnosis/phrases.hpp"
#include "planner/diagnosis/squeezer.hpp"
#include "support/text.hpp"
#include "support/text_stream.hpp"

namespace memplan {
namespace {

using enum Sign;

constexpr std::size_t kLookAhead = 2000;  // the longest message, squeezed
constexpr std::size_t kLookBack = 400;
constexpr std::size_t kLongestName = 60;
constexpr std::size_t kLongestQuote = 200;
constexpr Count kLongestTraceback = 12'000;
constexpr Count kNoFrame = -2 * kLongestTraceback;

// Of four letters. Few places in a log share it with the start of a phrase.
std::uint16_t hash_of(const char* letters) {
  std::uint32_t word = 0;
  std::memcpy(&word, letters, sizeof(word));
  return static_cast<std::uint16_t>(word * 2'654'435'761U >> 16);
}

// Of a log's errors, the first of the gravest kind is the one that ended the run.
enum class Gravity { none, hint, exception, fatal, full_allocator };

Gravity gravity_of(Sign sign) {
  if (sign == allocator_full) return Gravity::full_allocator;
  if (sign < npu_driver_full) return Gravity::fatal;
  return sign == waited || sign == map_worker_died || sign == loader_died ? Gravity::hint : Gravity::none;
}

class Scanner {
 public:
  Scanner(const std::vector<std::string>& libraries, const std::vector<LogMark>& marks) : marks_(marks) {
    for (const LogMark& mark : marks) look_for({.text = mark.text, .action = Action::read_mark});
    for (const Phrase& phrase : known_phrases()) look_for(phrase);
    for (const Family& family : families()) {
      if (!family.passes_3d_positions) continue;
      look_for({texts_.emplace_back("modeling_" + std::string(family.type)), in_model_with_3d_positions});
    }
    for (const std::string& library : libraries) look_for_version(library);
    frames_.fill(kNoFrame);
    squeezer_.append("\n");
  }

  void take(std::string_view raw, std::size_t held_back) {
    squeezer_.append(raw);
    const std::string_view text = squeezer_.text();
    for (; position_ + held_back < text.size(); ++position_) {
      const std::uint16_t hash = hash_of(&text[position_]);
      if (!may_start_[hash]) continue;
      for (const Phrase& phrase : phrases_[hash]) {
        if (text.substr(position_).starts_with(phrase.text)) meet(phrase);
      }
    }
    const std::size_t done = position_ - std::min(position_, kLookBack);
    squeezer_.drop_front(done);
    position_ -= done;
    dropped_ += static_cast<Count>(done);
  }

  LogFacts finish() {
    take("\n", sizeof(std::uint32_t) - 1);
    if (gravity_ == Gravity::none && !facts_.has(npu_driver_full)) take_stock();
    LogFacts facts = gravity_ < Gravity::exception && earlier_run_ ? *earlier_run_ : facts_;
    facts.versions = versions_;
    facts.device = device_;
    if (first_mark_ < marks_.size()) facts.trainer = marks_[first_mark_];
    if (is_on_npu_) facts.set(on_npu);
    return facts;
  }

 private:
  void look_for(const Phrase& phrase) {
    phrases_[hash_of(phrase.text.data())].push_back(phrase);
    may_start_.set(hash_of(phrase.text.data()));
  }

  // The phrase is the name and the letter after it, since a name alone can be too short.
  void look_for_version(const std::string& library) {
    std::vector<std::string> spellings = {library, library, library == "torch" ? "pytorch" : library};
    std::ranges::replace(spellings[0], '-', '_');
    std::ranges::replace(spellings[1], '_', '-');
    for (const std::string& spelling : spellings) {
      if (!libraries_.emplace(spelling, library).second) continue;
      for (const char next : std::string_view("vi_=`:,0123456789")) {
        look_for({.text = texts_.emplace_back(spelling + next), .action = Action::read_version});
      }
    }
  }

  Count here() const { return dropped_ + static_cast<Count>(position_); }
  std::string restored_before() const {
    const std::size_t letters = std::min(position_, kLongestName);
    std::string text = squeezer_.restored(position_ - letters, letters + 1);
    text.pop_back();  // and keep the white space before the phrase
    return text;
  }

  void take_stock() {
    facts_.progress = training_;
    facts_.steps_logged = steps_logged_;
    facts_.was_evaluating = is_evaluating_;
    bool is_placed = training_ || steps_logged_ > 0;
    for (std::size_t i = static_cast<std::size_t>(in_loading); i < frames_.size(); ++i) {
      facts_.signs[i] = here() - frames_[i] < kLongestTraceback;
      is_placed = is_placed || facts_.signs[i];
    }
    unplaced_error_ = is_placed ? kNoFrame : here();
  }

  void reach(Gravity gravity) {
    if (gravity > gravity_) take_stock();
    gravity_ = std::max(gravity_, gravity);
  }

  // If nothing before the error says where the run was, what the other ranks print right after it does.
  void mark_frame(Sign sign, bool is_present) {
    frames_[static_cast<std::size_t>(sign)] = is_present ? here() : kNoFrame;
    if (here() - unplaced_error_ < kLongestTraceback) facts_.signs[static_cast<std::size_t>(sign)] = is_present;
  }

  // The innermost frame says where the run was. Lightning runs the model inside optimizer.step, and notebooks and rich
  // also print the lines around each call.
  void note_frame(Sign sign) {
    mark_frame(sign, true);
    if (sign < in_training_step || sign > in_backward) return;
    mark_frame(in_loading, false);
    mark_frame(in_optimizer, false);
  }

  void note(Sign sign, std::string_view before, std::string_view after) {
    constexpr std::size_t kDateWithin = 40;
    if (sign >= in_loading) return note_frame(sign);
    if (sign == on_npu || sign == npu_driver_full || sign == npu_kernel_fault) is_on_npu_ = true;
    if (sign == npu_driver_full && gravity_ == Gravity::none) take_stock();
    reach(gravity_of(sign));
    facts_.set(sign);
    if (sign == waited && facts_.time_out_date.empty()) facts_.time_out_date = date_in(before, true);
    if (sign == npu_driver_full) {
      facts_.npu_driver_date = std::max(facts_.npu_driver_date, date_in(after.substr(0, kDateWithin), false));
    }
  }

  void read_exception() {
    std::string before = restored_before();
    std::string from(trimmed(squeezer_.restored(position_, kLongestQuote)));
    std::optional<std::string> line = exception_at(before, from);
    if (!line) {  // A terminal may have broken the line inside the name.
      std::erase(before, '\n');
      std::erase(from, '\n');
      line = exception_at(before, from);
    }
    if (!line || follows_from_another(*line)) return;
    const std::string name = line->substr(0, line->find(':'));
    if (name.ends_with("MemoryError") && !name.ends_with("OfMemoryError")) note(host_allocation, "", "");
    if (facts_.exception.empty()) facts_.exception = *line;
    last_exception_ = here();
    reach(Gravity::exception);
  }

  void read_version(std::string_view spelling) {
    if (const std::optional<std::string> version =
            version_at(restored_before(), squeezer_.restored(position_ + spelling.size(), kLongestName))) {
      versions_[libraries_.at(std::string(spelling))] = *version;
    }
  }

  void read_mark(std::string_view text) {
    const auto mark = std::ranges::find(marks_, text, &LogMark::text);
    first_mark_ = std::min(first_mark_, static_cast<std::size_t>(mark - marks_.begin()));
    if (mark->version_of.empty()) return;
    if (const auto version = version_at("", squeezer_.restored(position_ + text.size() - 1, kLongestName))) {
      versions_[mark->version_of] = *version;
    }
  }

  // A run that goes on has survived the exceptions that it printed.
  void go_on(const ProgressBar& bar) {
    if (gravity_ == Gravity::exception && bar.done > (facts_.progress ? facts_.progress->done + 1 : 0)) {
      gravity_ = Gravity::none;
      facts_.exception.clear();
    }
    training_ = bar;
    is_evaluating_ = false;
    frames_.fill(kNoFrame);
  }

  // The first bar without a label is the training's, unless it ends before any loss is logged. A bar with another total
  // runs within it.
  void advance(const LabelledBar& found) {
    using Task = LabelledBar::Task;
    const auto& [task, bar] = found;
    if (task == Task::other) return;
    if (task == Task::loading || task == Task::preprocessing) {
      const Sign sign = task == Task::loading ? in_loading : in_preprocessing;
      if (bar.done < bar.total) return note_frame(sign);
      frames_[static_cast<std::size_t>(sign)] = kNoFrame;
      return;
    }
    const bool is_another = task == Task::unlabelled && training_ && bar.total != training_->total;
    if (task == Task::evaluation ||
        (is_another && (training_->done < training_->total || steps_logged_ > 0 || has_trained_))) {
      is_evaluating_ = bar.done < bar.total;
    } else if (!training_ || bar.done != training_->done) {
      go_on(bar);
    }
  }

  // What the libraries print as they start can look like frames. Other ranks' and chained tracebacks add to the first.
  void start_traceback() {
    if (here() - last_traceback_ >= kLongestTraceback) {
      std::fill(frames_.begin() + static_cast<std::ptrdiff_t>(in_device_setup), frames_.end(), kNoFrame);
    }
    last_traceback_ = here();
  }

  void start_run() {
    if (gravity_ >= Gravity::fatal) earlier_run_ = facts_;
    facts_ = {.ranks = facts_.ranks};
    gravity_ = Gravity::none;
    training_.reset();
    steps_logged_ = 0;
    is_evaluating_ = has_trained_ = false;
    frames_.fill(kNoFrame);
    unplaced_error_ = kNoFrame;
  }

  void meet(const Phrase& phrase) {
    const std::string_view text = squeezer_.text();
    const std::string_view before =
        text.substr(position_ - std::min(position_, kLookBack), std::min(position_, kLookBack));
    const std::string_view after = text.substr(position_ + phrase.text.size(), kLookAhead - phrase.text.size());
    if (!phrase.unless_before.empty() && after.starts_with(phrase.unless_before)) return;
    if (phrase.text.ends_with("_model") && names_data(after)) return;
    switch (phrase.action) {
      case Action::read_message:
        // The CPU's allocator says `you tried to allocate`.
        if (before.ends_with("you") || (facts_.message && facts_.message->cached)) return;
        if (const AllocatorMessage message = parse_allocator_message(after); message.tried) {
          if (!facts_.message || message.cached) facts_.message = message;
          note(phrase.sign, before, after);
        }
        return;
      case Action::read_progress:
        if (std::optional<LabelledBar> found = bar_at_end(before)) {
          if (phrase.text.starts_with("examples")) found->task = LabelledBar::Task::preprocessing;
          advance(*found);
        }
        return;
      case Action::read_exception: return read_exception();
      case Action::read_version: return read_version(phrase.text.substr(0, phrase.text.size() - 1));
      case Action::read_device: {
        const std::string rest = squeezer_.restored(position_ + phrase.text.size(), kLongestName);
        device_ = trimmed(std::string_view(rest).substr(0, rest.find('\n')));
        return;
      }
      case Action::read_mark: return read_mark(phrase.text);
      case Action::read_ranks:
        if (const std::optional<Count> ranks = number_at_start(after)) facts_.ranks = ranks;
        return;
      case Action::read_signal: {
        constexpr Count kSighup = 1;
        const std::string number = squeezer_.restored(position_ + phrase.text.size(), 2);
        return note(number_at_start(trimmed(number)) == kSighup ? hung_up : told_to_stop, before, after);
      }
      case Action::count_loss: ++steps_logged_; return;
      case Action::read_step:
        if (training_ || steps_logged_ >= LogFacts::kStepsToSettle) return;  // This saves time in a long log.
        steps_logged_ = std::max(steps_logged_, step_of_loss(restored_before(), after).value_or(0));
        return;
      case Action::start_traceback: return start_traceback();
      case Action::start_run: return start_run();
      case Action::end_training: has_trained_ = true; return;
      case Action::start_evaluation:
        if (const std::size_t at = after.substr(0, kLookBack).find("batchsize="); at != std::string_view::npos) {
          facts_.eval_batch = number_at_start(after.substr(after.find('=', at) + 1));
        }
        [[fallthrough]];
      case Action::end_evaluation: is_evaluating_ = phrase.action == Action::start_evaluation; return;
      case Action::note_in_function_name:
        // The Trainer's _maybe_log_save_evaluate also logs and saves.
        if (starts_word_of_function(restored_before(), phrase.text) && !before.ends_with("log_save_")) {
          note_frame(phrase.sign);
        }
        return;
      case Action::note_at_line_start:
        if (restored_before().ends_with('\n')) note_frame(phrase.sign);
        return;
      case Action::note_outer_frame: return mark_frame(phrase.sign, true);
      case Action::note:
        // A program may kill itself once it has printed its error.
        if (phrase.text.ends_with(Squeezer::kShellKilled) && here() - last_exception_ < Count{kLookBack}) return;
        return note(phrase.sign, before, after);
    }
  }

  std::deque<std::string> texts_;                                   // of the phrases that are made here
  std::unordered_map<std::uint16_t, std::vector<Phrase>> phrases_;  // by hash
  std::bitset<1 << 16> may_start_;
  std::map<std::string, std::string> libraries_;  // by spelling
  Squeezer squeezer_;
  std::size_t position_ = 0;
  Count dropped_ = 0;

  // Of the present run.
  std::array<Count, static_cast<std::size_t>(Sign::count)> frames_{};  // where each was last seen
  Count unplaced_error_ = kNoFrame;
  Count last_traceback_ = kNoFrame;
  Count last_exception_ = kNoFrame;
  std::optional<ProgressBar> training_;
  Count steps_logged_ = 0;
  bool is_evaluating_ = false;
  bool has_trained_ = false;
  Gravity gravity_ = Gravity::none;
  LogFacts facts_;

  // Of the whole log.
  const std::vector<LogMark>& marks_;
  std::size_t first_mark_ = marks_.size();
  std::optional<LogFacts> earlier_run_;
  Versions versions_;
  std::string device_;
  bool is_on_npu_ = false;
};

}  // namespace

LogFacts read_log(std::istream& log, const std::vector<std::string>& libraries, const std::vector<LogMark>& marks) {
  Scanner scanner(libraries, marks);
  read_as_ascii(log, [&](std::string_view piece) { scanner.take(piece, kLookAhead); });
  return scanner.finish();
}

}  // namespace memplan
