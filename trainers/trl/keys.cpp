#include "trainers/trl/keys.hpp"

#include <fmt/format.h>

#include "support/errors.hpp"
#include "support/fields.hpp"

namespace memplan::trl {
namespace {

constexpr const char* kFolder = "trl";

// The first key that only this command takes; empty if there is none.
std::string key_of_command(const std::string& command, const Fields& train) {
  const KeyTable own({command}, kFolder);
  for (const std::string& key : train.keys()) {
    if (own.knows(key)) return key;
  }
  const std::vector<std::string> losses = train.list("loss_type");
  const bool is_sft_loss = !losses.empty() && (losses.front() == "nll" || losses.front() == "dft");
  return !losses.empty() && is_sft_loss == (command == "sft") ? "loss_type" : "";
}

}  // namespace

const KeyTable& train_keys() {
  static const KeyTable kKeys({"train", "sft", "dpo"}, kFolder);
  return kKeys;
}

std::string command_of(const Document& train, const std::string& given) {
  const Fields fields(train);
  const std::string of_sft = key_of_command("sft", fields);
  const std::string of_dpo = key_of_command("dpo", fields);
  // All of TRL's commands take the commonest keys, and the others need more memory than `sft`.
  if (given.empty() && of_sft.empty() && of_dpo.empty()) {
    throw InputError(
        "these are TRL's settings, but no key says which command runs them; end the line with `-- trl sft` or "
        "`-- trl dpo`");
  }
  std::string command = !given.empty() ? given : of_dpo.empty() ? "sft" : "dpo";
  if (const std::string& foreign = command == "sft" ? of_dpo : of_sft; !foreign.empty()) {
    fields.fail(foreign, fmt::format("`trl {}` does not take it; is this the other command's config?", command));
  }
  return command;
}

}  // namespace memplan::trl
