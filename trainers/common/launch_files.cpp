#include "trainers/common/launch_files.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "model_specs/job/trainer.hpp"
#include "support/fields.hpp"
#include "support/secrets.hpp"
#include "support/yaml_editor.hpp"
#include "trainers/common/earlier_plan.hpp"
#include "trainers/common/start_hazards.hpp"

namespace memplan {
namespace {

namespace fs = std::filesystem;

// A local part such as `+cu128` is on no public index.
std::string pin(const std::string& library, const Stack& stack) {
  const auto found = stack.versions.find(library);
  if (found == stack.versions.end()) return library + '\n';
  const std::string version = found->second.substr(0, found->second.find('+'));
  return fmt::format("{}=={}{}\n", library, version, std::ranges::count(version, '.') < 2 ? ".*" : "");
}

std::string requirements(const Sources& sources, const Scenario& scenario) {
  std::vector<std::string> libraries = {"transformers", "torch", "accelerate", "peft"};
  if (sources.trainer->package() != libraries.front()) libraries.insert(libraries.begin(), sources.trainer->package());
  if (scenario.cluster.device.platform == Platform::ascend) libraries.emplace_back("torch_npu");
  for (const std::string& package : sources.trainer->packages(sources)) {
    if (std::ranges::count(libraries, package) == 0) libraries.push_back(package);
  }
  std::string text = "# The versions that this plan holds for. Others can need more memory.\n";
  for (const std::string& library : libraries) {
    if (library == "flash-attn") text += "# Install this one after torch, with --no-build-isolation.\n";
    if (library == "triton-ascend") {
      text += "# Install this one in place of triton, as Liger's README says for Ascend.\n";
    }
    text += pin(library, sources.stack);
  }
  return text;
}

}  // namespace

std::vector<OutputFile> plan_folder(const Sources& sources, const KeyTable& keys, const std::string& script,
                                    const std::string& folder, const Host& host) {
  std::vector<OutputFile> files;
  const auto add = [&](const char* name, const std::string& content, const std::string& copied_from) {
    files.push_back({"--out", fs::path(folder) / name, content, holds_secret(content), copied_from});
  };
  Document train = sources.train;
  if (sources.deepspeed) {
    train.set("deepspeed", (fs::path(host.absolute(folder)) / "ds_config.json").lexically_normal().string());
  }
  std::map<std::string, std::string> renamed = keys.renamed();
  for (const auto& [old_name, name] : keys.renamed()) {
    if (stack_takes(sources.stack, keys, name)) continue;
    train.rename(name, old_name);
    renamed.erase(old_name);
  }
  add("train.yaml", as_yaml(train, renamed), train.source());
  if (sources.deepspeed) add("ds_config.json", sources.deepspeed->as_json(), sources.deepspeed->source());
  const Scenario scenario = resolve(sources);
  if (std::optional<Document> config = sources.accelerate) {
    const std::optional<DType>& precision = scenario.job.half_precision;
    config->set("mixed_precision", !precision ? "no" : precision == DType::bf16 ? "bf16" : "fp16");
    config->set("num_processes", scenario.cluster.ranks);
    config->set("num_machines", scenario.cluster.nodes);
    if (Fields(*config).text("gpu_ids", "all") != "all" &&
        std::ssize(Fields(*config).list("gpu_ids")) < scenario.cluster.ranks_per_node()) {
      config->erase("gpu_ids");
    }
    add("accelerate.yaml", as_yaml(*config), config->source());
  }
  add("requirements.txt", requirements(sources, scenario), "");
  add("launch.sh", script, "");
  return replacing_earlier_plan(files, folder, host);
}

std::vector<std::string> unexpanded_keys(const Document& train) {
  std::vector<std::string> keys = Fields(train).keys();
  std::erase_if(keys, [&](const std::string& key) {
    const std::string value = Fields(train).text(key);
    return !train.original_yaml().empty() ? !value.starts_with('$') : value.find('$') == std::string::npos;
  });
  return keys;
}

void add_liger_packages(const Sources& sources, std::vector<std::string>& packages) {
  packages.emplace_back("liger-kernel");
  if (sources.hardware.device.platform == Platform::ascend) packages.emplace_back("triton-ascend");
}

}  // namespace memplan
