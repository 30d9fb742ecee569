#include "trainers/common/find_model.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "model_specs/families/catalog.hpp"
#include "model_specs/families/model_config.hpp"
#include "support/text.hpp"
#include "trainers/common/hub.hpp"

namespace memplan {
namespace {

bool is_among(const std::string& word, const char* words) {
  return std::ranges::count(split(words, ' '), lowercase(word)) > 0;
}

// The last comes first. A cache's own folders are passed over.
std::vector<std::string> folder_names(const std::string& path) {
  std::vector<std::string> parts = split(path, path.find('\\') == std::string::npos ? '/' : '\\');
  std::erase(parts, "");
  if (parts.size() > 2 && parts[parts.size() - 2] == "snapshots") parts.resize(parts.size() - 2);
  if (parts.empty()) return {path};
  if (const std::size_t dashes = parts.back().rfind("--"); dashes != std::string::npos) {
    parts.back().erase(0, dashes + 2);
  }
  return {parts.rbegin(), parts.rend()};
}

// `a/b` may be a folder that is not here. These are the usual names of such a folder, and the accounts that publish
// other owners' models unchanged, or only quantized.
bool keeps_others_models(const std::string& owner) {
  return is_among(owner,
                  "model models ckpt ckpts checkpoints weights pretrained pretrained_models hf_models llm llms data "
                  "unsloth nousresearch llm-research ai-modelscope modelscope thebloke techxgenus hugging-quants");
}

// Such as `sft`, `full-merged` or `checkpoint-500`, which say nothing of the model.
bool names_a_run(const std::string& name) {
  std::string words = name;
  std::ranges::replace(words, '_', '-');
  return std::ranges::all_of(split(words, '-'), [](const std::string& word) {
    return parse_number(word) ||
           is_among(word, "full freeze lora sft pt dpo kto rm merged export final train checkpoint");
  });
}

// A catalog model's name, and then the usual words for a quantized checkpoint.
std::optional<ModelSpec> quantized_from_catalog(const Fields& train, const std::string& key, const std::string& name) {
  const std::string lower = lowercase(name);
  if (lower.ends_with("-unsloth-bnb-4bit")) {
    train.fail(key, "only its config.json says which layers stay in 16 bits; name a folder that has that file");
  }
  for (const char* method : {"-aqlm", "-gguf", "-hqq"}) {
    if (lower.find(method) != std::string::npos) {
      train.fail(key, fmt::format("{} weights are not modelled", method + 1));
    }
  }
  for (const auto& [suffix, format] : std::initializer_list<std::pair<std::string_view, Quantization>>{
           {"-bnb-4bit",
            {.method = Quantization::Method::bnb4,
            .bits = 4,
            .quantizes_scales = true,
            .packs_into_bytes = true,
            .spared = {"visual", "vision_", "multi_modal_projector"},
            .is_in_checkpoint = true}},
           {"-awq", {.method = Quantization::Method::awq, .bits = 4, .group = 128}},
           {"-gptq", {.method = Quantization::Method::gptq, .bits = 4, .group = 128}},
           {"-gptq-int4", {.method = Quantization::Method::gptq, .bits = 4, .group = 128}},
           {"-gptq-int8", {.method = Quantization::Method::gptq, .bits = 8, .group = 128}}}) {
    std::optional<ModelSpec> model =
        lower.ends_with(suffix) ? find_in_catalog(name.substr(0, name.size() - suffix.size())) : std::nullopt;
    if (!model) continue;
    model->name += name.substr(name.size() - suffix.size());
    model->quantization = format;
    return model;
  }
  return std::nullopt;
}

std::string without_format(const std::string& name) {
  const std::string lower = lowercase(name);
  return name.substr(0, std::min(lower.find("-awq"), lower.find("-gptq")));
}

// By the last folder, or by the one that a run's own folders are in.
std::optional<ModelSpec> guess_from_names(const Fields& train, const std::string& key,
                                          const std::vector<std::string>& names) {
  const auto name = std::ranges::find_if_not(names, names_a_run);
  if (name == names.end()) return std::nullopt;
  std::optional<ModelSpec> model = find_in_catalog(*name);
  if (!model) model = quantized_from_catalog(train, key, *name);
  // What has trained under mixed precision is saved in fp32.
  if (model && name != names.begin() && !model->quantization.packs()) model->dtype = DType::fp32;
  return model;
}

}  // namespace

ModelSpec find_model(const Fields& train, const std::string& key, const ConfigFolder& folder,
                     const Environment& environment, const std::string& assumed_family, Warnings& warnings) {
  const std::string path = train.text(key);
  if (path.empty()) train.fail(key, "missing; name a model's folder, or one that `memplan models` lists");
  const std::vector<std::string> names = folder_names(path);
  const auto read = [&](const Document& config) {
    ModelSpec model = read_model(config, assumed_family, warnings);
    model.name = names.front();
    return model;
  };
  if (const std::optional<Document> config = folder.find(path + "/config.json")) return read(*config);

  const HubModel hub{path, train.text("model_revision", "main"), train.text("cache_dir"), train.text("hf_hub_token")};
  const HubVariables variables{folder.host, environment};
  const std::string owner = is_hub_id(path) ? names.back() : "";
  std::string failure;
  if (!owner.empty()) {
    if (const std::optional<Document> config = cached_config(variables, hub)) return read(*config);
    const bool is_latest = hub.revision == "main" || hub.revision == "master";
    if (const std::optional<ModelSpec> model = is_latest ? find_in_catalog(names.front(), owner) : std::nullopt) {
      return *model;
    }
    if (const std::optional<Document> config = downloaded_config(variables, hub, failure)) return read(*config);
  }

  std::optional<ModelSpec> model = guess_from_names(train, key, names);
  const bool is_plain = model && find_in_catalog(names.front());
  const bool is_that_model = model && (owner.empty() || keeps_others_models(owner) || names_a_run(names.front()) ||
                                       find_in_catalog(without_format(names.front()), owner));
  if (is_that_model) {
    model->is_known_by_name = names.size() > 1;
    if (is_plain && owner.empty()) return *model;
    warnings.push_back(
        {"model_guessed", fmt::format("{} has no config.json here, so by its name it is taken for {} in {}", path,
                                      model->name, name_of(model->dtype))});
    return *model;
  }
  train.fail(key, fmt::format("no config.json there{}, and {}; name the model's folder",
                              failure.empty() ? "" : " or from the Hub (" + failure + ')',
                              model ? "the catalog's model of that name is another owner's"
                                    : "not in the catalog (nearest: " + nearest(names.front(), catalog_names()) + ')'));
}

}  // namespace memplan
