#include "cli/reports/dataset_text.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cli/reports/words.hpp"

namespace memplan {
namespace {

std::string place_of(const Row& row, const Dataset& dataset) {
  return fmt::format("{} {} of {}", row.file == 0 ? "line" : "row", grouped(row.number), dataset.files[row.file]);
}

std::string longest_in(const SeenBatch& batch) { return grouped(std::ranges::max(batch.tokens)); }

std::string when(const Report& report, const DataReport& data) {
  if (data.chance_of_failure) {
    return line("With {} the order is not known; the chance of failure in {} steps is {}",
                report.scenario.schedule.hides_order, grouped(data.steps), percent(*data.chance_of_failure));
  }
  const std::optional<Failure>& failure = report.failure;
  if (failure && failure->step) {
    const std::string at = fmt::format("That is at step {} of {}", grouped(*failure->step), grouped(data.steps));
    if (!failure->sample) return line("{}, whichever samples that step has", at);
    const Dataset& dataset = *report.scenario.data;
    const Row& row = (data.failing ? dataset.train : dataset.eval).rows[*failure->sample];
    if (!data.failing) {
      return line("{}, on rank {}, for the evaluation sample in {}", at, failure->rank, place_of(row, dataset));
    }
    return line("{}, on rank {}, for the sample in {}, which has {} tokens", at, failure->rank, place_of(row, dataset),
                longest_in(*data.failing));
  }
  if (!data.heaviest) return "";
  return line("The heaviest batch comes at step {} of {}, on rank {}, with up to {} tokens in a sample",
              grouped(data.heaviest->step), grouped(data.steps), data.heaviest->rank, longest_in(*data.heaviest));
}

std::string spread(const DataReport& data) {
  const std::optional<SeenBatch>& fullest = data.failing ? data.failing : data.heaviest;
  if (!fullest || !data.lightest_beside || data.lightest_beside->rank == fullest->rank) return "";
  return line("Its tensors then take {}, and those of rank {} only {}", gib(fullest->tensor_peak),
              data.lightest_beside->rank, gib(data.lightest_beside->tensor_peak));
}

std::string too_long(const Report& report, const DataReport& data) {
  if (data.safe_cutoff == 0 || report.scenario.job.packs) return "";
  if (data.too_long == 0) {
    return line("None of the {} samples is too long; the longest has {} tokens", grouped(data.samples),
                grouped(report.scenario.longest_sample()));
  }
  return line("{} of {} samples {} too long; {}={} is safe, and drops {} of the tokens", grouped(data.too_long),
              grouped(data.samples), data.too_long == 1 ? "is" : "are", report.scenario.key_of(Setting::cutoff),
              data.safe_cutoff, percent(data.dropped_share)) +
         longest_samples_as_text(*report.scenario.data, data.safe_cutoff);
}

}  // namespace

std::string longest_samples_as_text(const Dataset& dataset, Count cutoff) {
  constexpr std::size_t kShown = 5;
  const std::vector<Row> rows = dataset.train.longest_rows(cutoff, kShown);
  std::string text = rows.empty() ? "" : "The longest are in:\n";
  for (const Row& row : rows) {
    text += line("  {}, with {}{} tokens", place_of(row, dataset), row.is_cut ? "at least " : "",
                 grouped(std::max(row.tokens, row.other_tokens)));
  }
  return text;
}

std::string dataset_as_text(const Report& report) {
  return report.data ? when(report, *report.data) + spread(*report.data) + too_long(report, *report.data) : "";
}

}  // namespace memplan
