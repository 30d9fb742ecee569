#include "trainers/trl/keys.hpp"

#include <fmt/format.h>

#include <map>

#include "support/fields.hpp"

namespace memplan::trl {
namespace {

constexpr const char* kFolder = "trl";

std::string section_of_loss(const std::string& loss) {
  if (loss == "nll" || loss == "dft" || loss == "chunked_nll") return "sft";
  return loss == "kto" || loss == "apo_zero_unpaired" ? "kto" : "preference";
}

// The first key that the config has of each section of keys.tsv.
std::map<std::string, std::string> telling_keys(const Fields& train) {
  std::map<std::string, std::string> found;
  for (const char* section : {"sft", "preference", "kto", "reward"}) {
    const KeyTable own({section}, kFolder);
    for (const std::string& key : train.keys()) {
      if (own.knows(key)) found.emplace(section, key);
    }
  }
  if (const std::vector<std::string> losses = train.list("loss_type"); !losses.empty()) {
    found.emplace(section_of_loss(losses.front()), "loss_type");
  }
  return found;
}

}  // namespace

const KeyTable& train_keys() {
  static const KeyTable kKeys({"train", "sft", "preference", "kto", "reward"}, kFolder);
  return kKeys;
}

std::string command_of(const Document& train, const std::string& given) {
  const Fields fields(train);
  const std::map<std::string, std::string> keys = telling_keys(fields);
  std::string command = given;
  if (command.empty() && fields.text("lora_task_type") == "SEQ_CLS") command = "reward";
  for (const char* section : {"kto", "reward", "preference", "sft"}) {
    if (command.empty() && keys.contains(section)) command = section;
  }
  if (command == "preference") command = "dpo";
  for (const auto& [section, key] : keys) {
    if (section == command || (section == "preference" && (command == "dpo" || command == "kto"))) continue;
    fields.fail(key, fmt::format("`trl {}` does not take it; is this another command's config?", command));
  }
  return command;
}

}  // namespace memplan::trl
