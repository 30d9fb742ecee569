#include "trainers/transformers/keys.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "support/fields.hpp"
#include "support/text.hpp"

namespace memplan::own_script {
namespace {

bool is_among(const std::string& word, const char* words) { return std::ranges::count(split(words, ' '), word) > 0; }

// `log_dir` does, and `teacher_model_path` does not.
bool sounds_harmless(const std::string& key) {
  constexpr const char* kLastWords = "dir folder path paths file files split column field seed project entity tags";
  constexpr const char* kWeightyWords =
      "model adapter lora peft teacher student ref reference reward base pretrained weight weights checkpoint ckpt "
      "resume config deepspeed ds fsdp offload image images video videos audio vision tower mm tokenizer vocab";
  const std::vector<std::string> words = split(lowercase(key), '_');
  return is_among(words.back(), kLastWords) &&
         std::ranges::none_of(words, [](const std::string& word) { return is_among(word, kWeightyWords); });
}

}  // namespace

const KeyTable& train_keys() {
  static const KeyTable kKeys({"train"}, "transformers");
  return kKeys;
}

Document take_unknown_keys(Document& train, const std::vector<std::string>& harmless) {
  const Document given = train;
  Document unknown;
  std::vector<std::string> doubtful;
  for (const auto& [key, value] : given.root().items()) {
    if (train_keys().knows(key)) continue;
    if (!sounds_harmless(key) && std::ranges::count(harmless, key) == 0) doubtful.push_back(key);
    unknown.set(key, value);
    train.erase(key);
  }
  if (doubtful.empty()) return unknown;
  std::string names;
  for (const std::vector<std::string>* keys : {&harmless, &std::as_const(doubtful)}) {
    for (const std::string& key : *keys) names += (names.empty() ? "" : ",") + key;
  }
  Fields(given).fail(
      doubtful.front(),
      fmt::format("only the script knows what {}, and the nearest key that memplan reads is {}; if "
                  "memory does not depend on {}, add harmless={} before --",
                  doubtful.size() == 1 ? "this does" : fmt::format("this and {} more do", doubtful.size() - 1),
                  nearest(doubtful.front(), train_keys().keys()), doubtful.size() == 1 ? "it" : "them", names));
}

bool is_flag(const Sources& sources, const std::string& key) {
  static const KeyTable kOfTrainer({"train"});
  return kOfTrainer.knows(key) || Fields(sources.others.at(kTaken)).has(key);
}

}  // namespace memplan::own_script
