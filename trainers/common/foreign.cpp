#include "trainers/common/foreign.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "support/text.hpp"
#include "trainers/common/data.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/common/shell_text.hpp"
#include "trainers/common/shell_words.hpp"

namespace memplan {

std::string foreign_owner(const std::string& program) {
  static const Table kForeign = trainers_table("foreign_programs.tsv");
  for (std::size_t row = 0; row < kForeign.size(); ++row) {
    for (const std::string& pattern : split(kForeign.cell(row, "programs"), ' ')) {
      if (matches('/' + program, "*/" + pattern)) return kForeign.cell(row, "owner");
    }
  }
  return "";
}

// Such a program may stand after `ray job submit --`, or after a launcher with options that are not read.
void refuse_foreign_program(std::span<const std::string> words, const Environment& environment) {
  if (is_enabled(environment, "USE_V1")) {
    throw InputError("USE_V1: this starts LLaMA-Factory's v1 trainer, which is not modelled");
  }
  for (std::size_t i = 0; i < words.size(); ++i) {
    std::string program = words[i];
    if (i > 0 && is_among(words[i - 1], "-m --module")) {
      std::ranges::replace(program, '.', '/');
      program += ".py";
    }
    const std::string owner = i == 0 || program.ends_with(".py") ? foreign_owner(program) : "";
    if (owner.empty()) continue;
    throw InputError(fmt::format("{:.80}: this belongs to {}, which is not modelled", as_written(words[i]), owner));
  }
}

void refuse_foreign_config(const Fields& train, const KeyTable& keys) {
  static const Table kForeign = trainers_table("foreign_keys.tsv");
  for (std::size_t row = 0; row < kForeign.size(); ++row) {
    if (kForeign.cell(row, "certain") != "yes") continue;
    for (const std::string& key : split(kForeign.cell(row, "keys"), ' ')) {
      if (!train.mentions(key) || keys.knows(key)) continue;
      train.fail(key, fmt::format("this key is for {}, which is not modelled", kForeign.cell(row, "owner")));
    }
  }
}

}  // namespace memplan
