#include "cli/reports/job_summary.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "cli/reports/words.hpp"
#include "model_specs/job/trainer.hpp"

namespace memplan {
namespace {

std::string method_in_words(const Scenario& scenario) {
  const std::string tuning = tuning_of(scenario);
  return tuning == "lora" ? "LoRA" : tuning == "qlora" ? "QLoRA" : tuning + " tuning";
}

}  // namespace

const char* objective_of(const Job& job) {
  return std::visit(
      Overloaded{[](Supervised) { return "sft"; }, [](Pretraining) { return "pt"; }, [](Dpo) { return "dpo"; },
                 [](Kto) { return "kto"; }, [](RewardModelling) { return "rm"; },
                 [](const Chat& chat) {
                   return chat.task == Chat::Task::conversation ? "chat"
                          : chat.task == Chat::Task::merging    ? "export"
                                                                : "predict";
                 }},
      job.objective);
}

const char* tuning_of(const Scenario& scenario) {
  switch (scenario.job.tuning) {
    case Tuning::full: return "full";
    case Tuning::freeze: return "freeze";
    case Tuning::lora: return scenario.model.quantization.packs() ? "qlora" : "lora";
    case Tuning::none: break;
  }
  return "none";
}

const char* back_end_of(const Scenario& scenario) {
  return std::visit(Overloaded{[&](const DataParallel&) { return scenario.cluster.ranks > 1 ? "ddp" : "none"; },
                               [](const DeepSpeed&) { return "deepspeed"; }, [](const Fsdp&) { return "fsdp"; },
                               [](const Megatron&) { return "megatron"; }},
                    scenario.job.parallelism);
}

std::vector<std::string> assumed_keys(const Scenario& scenario) {
  std::vector<std::string> keys = scenario.assumed;
  if (scenario.model.is_known_by_name) keys.insert(keys.begin(), scenario.key_of(Setting::model));
  return keys;
}

std::string job_as_text(const Scenario& scenario, bool has_ranks) {
  const Job& job = scenario.job;
  const Cluster& cluster = scenario.cluster;
  const std::vector<std::string> assumed = assumed_keys(scenario);
  bool has_marks = false;
  const auto marked = [&](const std::string& text, bool is_assumed) {
    has_marks |= is_assumed;
    return is_assumed ? text + '*' : text;
  };
  const auto of = [&](Setting setting, const std::string& text) {
    return marked(text, std::ranges::count(assumed, scenario.key_of(setting)) > 0);
  };
  std::vector<std::string> parts = {fmt::format("{} {} of {}", scenario.trainer->name(),
                                                of(Setting::objective, objective_of(job)),
                                                of(Setting::model, scenario.model.name))};
  if (!job.is<Chat>()) parts.push_back(of(Setting::tuning, method_in_words(scenario)));
  if (!job.only_merges()) {
    parts.push_back(scenario.tokens ? grouped(*scenario.tokens) + " tokens"
                                    : of(Setting::cutoff, grouped(job.cutoff) + " tokens"));
  }
  if (!job.is<Chat>()) parts.push_back(of(Setting::micro_batch, fmt::format("batch {}", job.batch)));
  if (has_ranks) {
    parts.push_back(marked(fmt::format("{} device{}", grouped(cluster.ranks), cluster.ranks == 1 ? "" : "s"),
                           cluster.ranks_are_assumed));
  }
  if (!job.is<Chat>()) {
    parts.push_back(job.data_parallel() && has_ranks && cluster.ranks > 1 ? "DDP" : back_end_in_words(job));
  }
  return line("Job: {}{}", fmt::join(parts, ", "), has_marks ? " (* assumed)" : "");
}

std::string warnings_as_text(const Scenario& scenario) {
  std::string text;
  for (const Warning& warning : scenario.warnings) text += line("warning: {}", warning.message);
  return text;
}

}  // namespace memplan
