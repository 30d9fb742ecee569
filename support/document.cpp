#include "support/document.hpp"

#include <fmt/format.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "support/errors.hpp"
#include "support/host.hpp"
#include "support/text.hpp"
#include "support/units.hpp"
#include "support/yaml_scalar.hpp"

namespace memplan {
namespace {

constexpr int kDeepestNesting = 32;
constexpr int kMostValues = 100'000;  // YAML aliases can multiply a small file

constexpr std::size_t kMostText = 4 * Document::kLargestFile;

class YamlConverter {
 public:
  explicit YamlConverter(std::string source) : source_(std::move(source)) {}

  Json convert(const YAML::Node& node, int depth = 0) {
    if (depth > kDeepestNesting || ++values_ > kMostValues) {
      throw InputError(fmt::format("{}: more than {} levels or {} values; check its aliases", source_, kDeepestNesting,
                                   kMostValues));
    }
    if (node.IsScalar()) return convert_scalar(node);
    if (node.IsMap()) return convert_map(node, depth);
    if (!node.IsSequence()) return nullptr;
    Json list = Json::array();
    for (const YAML::Node& item : node) list.push_back(convert(item, depth + 1));
    return list;
  }

  const std::string& repeated_key() const { return repeated_; }

 private:
  const std::string& counted(const std::string& text) {
    text_ += text.size();
    if (text_ > kMostText) throw InputError(source_ + ": more than 4 MiB of text once its aliases are filled in");
    return text;
  }

  Json convert_scalar(const YAML::Node& node) {
    const std::string& text = counted(node.Scalar());
    const std::string& tag = node.Tag();
    if (tag == "!" || tag == "tag:yaml.org,2002:str") return text;
    Json value = typed_scalar(text);
    if (tag == "tag:yaml.org,2002:float" && value.is_number()) return value.get<double>();
    if (tag == "?" || (tag == "tag:yaml.org,2002:int" && value.is_number_integer()) ||
        (tag == "tag:yaml.org,2002:bool" && value.is_boolean())) {
      return value;
    }
    throw InputError(fmt::format("{}: line {}: the tag {:.60} is not read", source_, node.Mark().line + 1, tag));
  }

  Json convert_map(const YAML::Node& node, int depth) {
    Json map = Json::object();
    for (const auto& entry : node) {
      const std::string& key = counted(entry.first.Scalar());
      Json value = convert(entry.second, depth + 1);
      if (key == "<<") {
        merge_under(map, value);
        continue;
      }
      if (const auto earlier = map.find(key); earlier != map.end() && !was_merged(key)) {
        if (*earlier != value) {
          throw InputError(fmt::format("{}: {} is set twice, again on line {}; keep one of them", source_, key,
                                       entry.first.Mark().line + 1));
        }
        repeated_ = key;
      }
      map[key] = std::move(value);
    }
    return map;
  }

  void merge_under(Json& map, const Json& defaults) {
    for (const Json& section : defaults.is_array() ? defaults : Json::array({defaults})) {
      for (const auto& [key, value] : section.items()) {
        if (map.emplace(key, Json(value)).second) merged_.push_back(key);
      }
    }
  }

  bool was_merged(const std::string& key) { return std::erase(merged_, key) > 0; }

  std::string source_;
  std::vector<std::string> merged_;
  std::string repeated_;
  int values_ = 0;
  std::size_t text_ = 0;
};

// yaml-cpp lets a quote run to the end of the text, but not into the mark that ends a document. Text with a zero byte
// is UTF-16, to which that mark cannot be added.
YAML::Node only_document(const std::string& text, const std::string& source) {
  try {
    const std::vector<YAML::Node> documents = YAML::LoadAll(text);
    if (documents.size() > 1) {
      throw InputError(source + ": a `---` line starts a second YAML document, and a config has only one");
    }
    if (text.find_first_of("\"'") != std::string::npos && text.find('\0') == std::string::npos) {
      YAML::Load(text + "\n...\n");
    }
    return documents.empty() ? YAML::Node() : documents.front();
  } catch (const YAML::Exception& error) {
    if (error.msg == YAML::ErrorMsg::DOC_IN_SCALAR || error.msg == YAML::ErrorMsg::EOF_IN_SCALAR) {
      throw InputError(source + ": a quote is opened and never closed");
    }
    throw InputError(fmt::format("{}: line {} is not valid YAML ({}); write `key: value`, with a space after the colon",
                                 source, error.mark.line + 1, error.msg));
  }
}

// Mirrors OmegaConf.merge: sections are merged key by key, and any other value is replaced.
void merge_into(Json& section, const Json& other) {
  for (const auto& [key, value] : other.items()) {
    Json& own = section[key];
    if (own.is_object() && value.is_object()) {
      merge_into(own, value);
    } else {
      own = value;
    }
  }
}

Json::json_pointer pointer_to(const std::string& path) {
  Json::json_pointer pointer;
  for (const std::string& key : split(path, '.')) pointer.push_back(key);
  return pointer;
}

}  // namespace

Document::Document() : Document(Json::object(), "the command line") {}

Document::Document(Json root, std::string source)
    : root_(std::make_shared<Json>(std::move(root))), source_(std::move(source)) {
  if (!root_->is_object()) {
    throw InputError(source_ + ": holds no settings; write one `key: value` a line, with a space after the colon");
  }
}

Document Document::read(const Host& host, const std::string& path) {
  const std::unique_ptr<std::istream> file = open_file(host, path);
  const auto buffer = std::make_unique_for_overwrite<std::array<char, kLargestFile + 1>>();
  const std::string text(buffer->data(), file->read(buffer->data(), std::ssize(*buffer)).gcount());
  if (std::ssize(text) > kLargestFile) throw InputError(path + ": larger than the limit of 1 MiB; is it a config?");
  return lowercase(path).ends_with(".json") ? parse_json(text, path) : parse_yaml(text, path);
}

Document Document::parse_json(std::string_view text, const std::string& source) {
  const auto limit_depth = [&](int depth, Json::parse_event_t, Json&) {
    if (depth > kDeepestNesting) throw InputError(fmt::format("{}: more than {} levels deep", source, kDeepestNesting));
    return true;
  };
  try {
    return {Json::parse(text, limit_depth), source};
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    throw InputError(fmt::format("{}: not valid JSON in UTF-8:{}", source, cause.substr(cause.find(']') + 1)));
  }
}

Document Document::parse_yaml(std::string text, const std::string& source) {
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');  // yaml-cpp knows no bare CR
  YamlConverter converter(source);
  Document document(converter.convert(only_document(text, source)), source);
  document.repeated_key_ = converter.repeated_key();
  document.yaml_ = std::make_shared<const std::string>(text);
  return document;
}

Json& Document::edit() {
  if (root_.use_count() > 1) root_ = std::make_shared<Json>(*root_);
  return *root_;
}

void Document::set(const std::string& path, const Json& value) { edit()[pointer_to(path)] = value; }

Json Document::parse_yaml_value(const std::string& text, const std::string& source) {
  return YamlConverter(source).convert(only_document(text, source));
}

void Document::merge(const Document& other) { merge_into(edit(), other.root()); }

void Document::merge(const std::string& path, Json value) {
  std::vector<std::string> keys = split(path, '.');
  if (std::ssize(keys) > kDeepestNesting) {
    throw InputError(fmt::format("{}: a key is more than {} levels deep", source_, kDeepestNesting));
  }
  std::ranges::reverse(keys);
  for (const std::string& key : keys) value = Json::object({{key, std::move(value)}});
  merge_into(edit(), value);
}

void Document::update(const Document& other) { edit().update(other.root()); }

void Document::erase(const std::string& path) {
  const Json::json_pointer pointer = pointer_to(path);
  if (root_->contains(pointer)) edit()[pointer.parent_pointer()].erase(pointer.back());
}

void Document::rename(const std::string& key, const std::string& new_key) {
  Json renamed = Json::object();
  for (const auto& [name, value] : root_->items()) renamed[name == key ? new_key : name] = value;
  root_ = std::make_shared<Json>(std::move(renamed));
}

std::string Document::as_json() const { return root_->dump(2, ' ', false, Json::error_handler_t::replace) + '\n'; }

}  // namespace memplan
