#include "trainers/common/versions.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <iterator>

#include "support/text.hpp"
#include "trainers/common/data.hpp"
#include "trainers/common/installed.hpp"
#include "trainers/common/transformers_trainer.hpp"
#include "trainers/registry.hpp"

namespace memplan {
namespace {

// A job may run without these.
constexpr std::array<const char*, 6> kOptional = {"deepspeed",    "flash-attn", "flash-linear-attention",
                                                  "liger-kernel", "mamba-ssm",  "bitsandbytes"};

Versions parse_named(const std::vector<std::string>& entries) {
  const std::vector<std::string> known = stack_libraries();
  Versions versions;
  for (const std::string& entry : entries) {
    if (entry.empty()) continue;
    const std::vector<std::string> parts = split(entry, '=');  // pip's `==` leaves an empty part in the middle
    const std::string library = nearest(parts.front(), known);
    if (squeezed(library) != squeezed(parts.front())) {
      throw InputError(fmt::format("--stack {}: unknown library; use {}", entry, fmt::join(known, ", ")));
    }
    const std::string& version = parts.back();
    const bool is_absent = version == kNotInstalled && std::ranges::count(kOptional, library) > 0;
    if (parts.size() < 2 || (!is_absent && !is_version(version))) {
      throw InputError(fmt::format("--stack {}: write a version, as in torch=2.6.0", entry));
    }
    versions[library] = version;
  }
  return versions;
}

// The last row whose version of the library is no newer.
std::size_t row_of(const std::string& library, const std::string& version) {
  const std::vector<Versions>& rows = contemporary_releases();
  const auto minor_of = [](const std::string& text) {
    return std::pair(parse_version(text)[0], parse_version(text)[1]);
  };
  std::size_t row = rows.size() - 1;
  while (row > 0 && minor_of(rows[row].at(library)) > minor_of(version)) --row;
  return row;
}

// The transformers that was current beside the named transformers, or else torch, and that has the model.
std::optional<std::string> transformers_of_the_time(const Versions& known, const ModelSpec& model) {
  const std::vector<Versions>& rows = contemporary_releases();
  if (known.contains("transformers")) return rows[row_of("transformers", known.at("transformers"))].at("transformers");
  if (!known.contains("torch")) return std::nullopt;
  std::size_t row = row_of("torch", known.at("torch"));
  while (row + 1 < rows.size() && parse_version(rows[row].at("transformers")) < model.first_release) ++row;
  return rows[row].at("transformers");
}

// That of the time, or the nearest that accepts the named libraries. As with pip, a newer one comes before an older.
const TrainerRelease& release_for(const Versions& known, const TrainerReleases& trainer, Version oldest,
                                  const ModelSpec& model) {
  if (known.contains(trainer.library)) return trainer.at(known.at(trainer.library));
  const std::vector<TrainerRelease>& all = trainer.all;
  const Version time = parse_version(transformers_of_the_time(known, model).value_or(all.back().beside));
  const auto start = std::find_if(all.begin(), all.end() - 1,
                                  [&](const TrainerRelease& release) { return parse_version(release.beside) >= time; });
  std::vector<const TrainerRelease*> order;
  for (auto release = start; release != all.end(); ++release) order.push_back(&*release);
  for (auto release = start; release != all.begin();) {
    // Metadata without an upper bound says nothing of another major release.
    if ((--release)->of("transformers").has_upper_bound() || parse_version(release->beside)[0] == time[0]) {
      order.push_back(&*release);
    }
  }
  std::stable_partition(order.begin(), order.end(),
                        [&](const TrainerRelease* release) { return parse_version(release->version) >= oldest; });
  for (const std::vector<std::string>& libraries :
       {std::vector<std::string>{"transformers", "torch", "peft", "accelerate"}, {"transformers"}}) {
    for (const TrainerRelease* release : order) {
      const auto is_accepted = [&](const std::string& library) {
        return !known.contains(library) || release->of(library).accepts(known.at(library));
      };
      if (std::ranges::all_of(libraries, is_accepted)) return *release;
    }
  }
  return *start;
}

Versions filled_beside(const Versions& known, const TrainerRelease& release, const ModelSpec& model) {
  const Requirement accepted = release.of("transformers");
  std::string transformers = transformers_of_the_time(known, model).value_or(release.beside);
  if (!known.contains("transformers") && !accepted.accepts(transformers)) {
    transformers =
        accepted.accepts(accepted.nearest_to(transformers)) ? accepted.nearest_to(transformers) : release.beside;
  }
  Versions filled = contemporary_releases()[row_of("transformers", transformers)];
  for (auto& [library, version] : filled) version = release.of(library).nearest_to(version);
  filled["transformers"] = transformers;
  return filled;
}

}  // namespace

TrainerReleases::TrainerReleases(std::string library, std::vector<std::string> traced, const std::string& folder)
    : library(std::move(library)), traced(std::move(traced)) {
  const Table table = trainers_table((folder.empty() ? this->library : folder) + "/releases.tsv");
  for (std::size_t row = 0; row < table.size(); ++row) {
    TrainerRelease& release = all.emplace_back(TrainerRelease{table.cell(row, "version"), table.cell(row, "beside")});
    for (const auto& [other, version] : contemporary_releases().front()) {
      release.requirements.emplace(other, table.cell(row, other));
    }
  }
}

TrainerReleases TrainerReleases::of_transformers() {
  TrainerReleases releases;
  releases.library = "transformers";
  releases.traced = traced_releases(releases.library);
  for (const Versions& row : contemporary_releases()) {
    releases.all.push_back({row.at(releases.library), row.at(releases.library)});
  }
  return releases;
}

const TrainerRelease& TrainerReleases::at(const std::string& version) const {
  auto release = all.end() - 1;
  while (release != all.begin() && parse_version(release->version) > parse_version(version)) --release;
  return *release;
}

std::vector<std::string> stack_libraries() {
  std::vector<std::string> known = {"torch"};
  for (const TransformersTrainer* trainer : trainers()) known.push_back(trainer->package());
  known.insert(known.end(), {"peft", "accelerate", "torch_npu"});
  known.insert(known.end(), kOptional.begin(), kOptional.end());
  return known;
}

Stack read_stack(const std::string& named, const TrainerReleases& trainer, Version oldest, const ModelSpec& model,
                 const Host& host) {
  std::vector<std::string> entries = split(named, ',');
  const bool asks_for_installed = std::erase(entries, "installed") > 0;
  Versions known = parse_named(entries);
  const bool names_a_stack =
      known.contains(trainer.library) || known.contains("transformers") || known.contains("torch");
  const Versions installed = asks_for_installed ? installed_versions(host)
                             : names_a_stack    ? Versions()
                                                : versions_beside(trainer.library, host);
  known.insert(installed.begin(), installed.end());
  for (const TransformersTrainer* other : trainers()) {
    if (other->package() != trainer.library && other->package() != "transformers") known.erase(other->package());
  }
  for (const char* library : kOptional) {
    if (!installed.empty()) known.emplace(library, kNotInstalled);
  }

  const TrainerRelease& release = release_for(known, trainer, oldest, model);
  Stack stack{.versions = filled_beside(known, release, model),
              .origin = !installed.empty() ? Stack::Origin::installed
                        : names_a_stack    ? Stack::Origin::named
                                           : Stack::Origin::fresh_install};
  stack.versions[trainer.library] = release.version;
  stack.has_released_trainer = known.contains(trainer.library) && known.at(trainer.library) == release.version;
  return pinned(stack, known, model);
}

void warn_of_versions(const Stack& stack, const TrainerReleases& trainer, Warnings& warnings) {
  std::erase_if(warnings,
                [](const Warning& old) { return old.id == "stack_not_traced" || old.id == "versions_conflict"; });
  const std::string& own = stack.versions.at(trainer.library);
  const std::string& transformers = stack.versions.at("transformers");
  const TrainerRelease& release = trainer.at(own);
  const Requirement newest = trainer.all.back().of("transformers");
  const bool is_too_new = parse_version(newest.nearest_to(transformers)) < parse_version(transformers);
  if (own == release.version && (stack.known.contains(trainer.library) || is_too_new) &&
      !release.of("transformers").accepts(transformers)) {
    warnings.push_back({"versions_conflict",
                        fmt::format("{} {} does not accept transformers {}, so pip does not install the two together",
                                    trainer.library, own, transformers)});
  }

  std::vector<std::string> untraced;
  for (const auto& [library, text] : stack.versions) {
    const std::vector<std::string> traced = library == trainer.library ? trainer.traced : traced_releases(library);
    if (traced.empty() || (library == "transformers" && text == trainer.all.back().beside)) continue;
    const Version version = parse_version(text);
    if (std::ranges::count(traced, fmt::format("{}.{}", version[0], version[1])) > 0) continue;
    untraced.push_back(fmt::format("{} {}", library, text));
  }
  if (!untraced.empty()) {
    warnings.push_back(
        {"stack_not_traced", fmt::format("not checked against {}: known differences are modelled, and others may exist",
                                         fmt::join(untraced, ", "))});
  }
}

std::vector<Versions> alternatives_to(const std::string& library, const Stack& stack, const TrainerReleases& trainer,
                                      const ModelSpec& model) {
  const Requirement accepted = trainer.at(stack.versions.at(trainer.library)).of(library);
  std::vector<Versions> found;
  for (const std::string& text : alternative_releases(library)) {
    const Version version = parse_version(text);
    if (version == parse_version(stack.versions.at(library)) || !accepted.accepts(text)) continue;
    // transformers 5 needs PEFT 0.18.
    const bool goes_with_others = version >= std::max(model.first_release, model.family->versions.modelled_since) &&
                                  (version[0] < 5 || stack.is_at_least("peft", {0, 18}));
    if (library != "transformers" || goes_with_others) found.push_back({{library, text}});
  }
  return found;
}

}  // namespace memplan
