#include "trainers/common/hub.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "support/text.hpp"

namespace memplan {
namespace {

namespace fs = std::filesystem;

constexpr const char* kUsesModelScope = "USE_MODELSCOPE_HUB";

std::string joined(const std::string& id) { return id.substr(0, id.find('/')) + "--" + id.substr(id.find('/') + 1); }

std::string first_word(const Host& host, const fs::path& path) {
  std::string word;
  if (const std::unique_ptr<std::istream> file = host.open(path)) *file >> word;
  return word;
}

bool is_name_letter(unsigned char letter) {
  return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.';
}

std::string escaped(const std::string& text) {
  std::string safe;
  for (const unsigned char letter : text) {
    safe += is_name_letter(letter) ? std::string(1, static_cast<char>(letter)) : fmt::format("%{:02X}", letter);
  }
  return safe;
}

std::string without_slashes(const std::string& url) { return url.substr(0, url.find_last_not_of('/') + 1); }

std::string modelscope_revision(const HubModel& model) { return model.revision == "main" ? "master" : model.revision; }

// huggingface_hub's constants.py. transformers 4 has a variable of its own.
std::vector<fs::path> hugging_face_folders(const HubVariables& variables, const HubModel& model) {
  std::vector<fs::path> folders;
  for (const fs::path cache : {model.cache, variables.path("TRANSFORMERS_CACHE", ""),
                               variables.path("HF_HUB_CACHE", variables.text("HUGGINGFACE_HUB_CACHE",
                                                                             hugging_face_home(variables) + "/hub"))}) {
    if (cache.empty()) continue;
    const fs::path repository = cache / ("models--" + joined(model.id));
    const std::string commit = first_word(variables.host, repository / "refs" / model.revision);
    folders.push_back(repository / "snapshots" / (commit.empty() ? model.revision : commit));
  }
  return folders;
}

// modelscope_hub's _download.py. The layouts from before ModelScope 1.38 come first, and write a dot as three
// underscores.
std::vector<fs::path> modelscope_folders(const HubVariables& variables, const HubModel& model) {
  std::string masked;
  for (const char letter : model.id) masked += letter == '.' ? "___" : std::string(1, letter);
  std::vector<fs::path> folders;
  for (const fs::path cache : {model.cache, variables.path("MODELSCOPE_CACHE", "~/.cache/modelscope")}) {
    if (cache.empty()) continue;
    for (const char* layout : {"", "models", "hub", "hub/models"}) {
      folders.insert(folders.end(), {cache / layout / model.id, cache / layout / masked});
    }
    folders.push_back(cache / "models" / joined(model.id) / "snapshots" / modelscope_revision(model));
  }
  return folders;
}

// huggingface_hub's utils/_auth.py, get_token, and utils/_headers.py, get_token_to_send.
Download from_hugging_face(const HubVariables& variables, const HubModel& model) {
  std::string token = model.token;
  if (token.empty() && !variables.is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
    const std::string saved =
        first_word(variables.host, variables.path("HF_TOKEN_PATH", hugging_face_home(variables) + "/token"));
    token = variables.text("HF_TOKEN", variables.text("HUGGING_FACE_HUB_TOKEN", saved));
  }
  return {fmt::format("{}/{}/resolve/{}/config.json",
                      without_slashes(variables.text("HF_ENDPOINT", "https://huggingface.co")), model.id,
                      escaped(model.revision)),
          token};
}

// modelscope_hub's _legacy_api.py. It sends no token, so it finds only public models.
Download from_modelscope(const HubVariables& variables, const HubModel& model) {
  std::string endpoint = variables.text("MODELSCOPE_ENDPOINT", variables.text("MODELSCOPE_DOMAIN", "modelscope.cn"));
  if (endpoint.find("://") == std::string::npos) endpoint.insert(0, "https://");
  return {fmt::format("{}/api/v1/models/{}/repo?Revision={}&FilePath=config.json", without_slashes(endpoint), model.id,
                      escaped(modelscope_revision(model)))};
}

}  // namespace

std::string HubVariables::text(const std::string& name, const std::string& fallback) const {
  const std::string value(trimmed(environment.contains(name) ? environment.at(name) : host.variable(name)));
  return value.empty() ? fallback : value;
}

std::string HubVariables::path(const std::string& name, const std::string& fallback) const {
  fs::path filled;
  for (const fs::path& part : fs::path(text(name, fallback))) {
    std::string word = part == "~" && filled.empty() ? "$HOME" : part.string();
    if (word.starts_with("${") && word.ends_with('}')) word = '$' + word.substr(2, word.size() - 3);
    filled /= word.starts_with('$') ? text(word.substr(1), part) : word;
  }
  return filled;
}

bool HubVariables::is_on(const std::string& name) const {
  const std::string word = lowercase(text(name));
  return word == "1" || word == "true" || word == "yes" || word == "y" || word == "on";
}

bool is_hub_id(const std::string& name) {
  const auto is_name = [](const std::string& part) {
    return !part.empty() && !part.starts_with('.') && std::ranges::all_of(part, is_name_letter);
  };
  const std::vector<std::string> parts = split(name, '/');
  return parts.size() == 2 && name.find(' ') == std::string::npos && std::ranges::all_of(parts, is_name);
}

std::string hugging_face_home(const HubVariables& variables) {
  return variables.path("HF_HOME", variables.text("XDG_CACHE_HOME", "~/.cache") + "/huggingface");
}

std::optional<Document> cached_config(const HubVariables& variables, const HubModel& model) {
  std::vector<fs::path> folders = hugging_face_folders(variables, model);
  const std::vector<fs::path> others = modelscope_folders(variables, model);
  folders.insert(variables.is_on(kUsesModelScope) ? folders.begin() : folders.end(), others.begin(), others.end());
  for (const fs::path& folder : folders) {
    if (variables.host.exists(folder / "config.json")) return Document::read(variables.host, folder / "config.json");
  }
  return std::nullopt;
}

std::optional<Document> downloaded_config(const HubVariables& variables, const HubModel& model, std::string& failure) {
  for (const std::string name : {"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}) {
    if (!variables.is_on(name)) continue;
    failure = name + " is set";
    return std::nullopt;
  }
  const bool uses_modelscope = variables.is_on(kUsesModelScope);
  Download request = uses_modelscope ? from_modelscope(variables, model) : from_hugging_face(variables, model);
  request.seconds = parse_number(variables.text("HF_HUB_DOWNLOAD_TIMEOUT")).value_or(10);
  request.most_bytes = Document::kLargestFile;
  const Response response = variables.host.download(request);
  if (response.status == 200) return Document::parse_json(response.body, model.id + " on the Hub");
  const bool is_denied = !uses_modelscope && (response.status == 401 || response.status == 403);
  failure =
      response.status == 0
          ? fmt::format("{}; {}_ENDPOINT may name a mirror", response.failure, uses_modelscope ? "MODELSCOPE" : "HF")
          : fmt::format("the Hub answers {}{}", response.status, is_denied ? "; a gated model needs HF_TOKEN" : "");
  return std::nullopt;
}

}  // namespace memplan
