#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace memplan {

class Host;

using Json = nlohmann::ordered_json;

// The settings of one YAML or JSON file, in the file's order. Copies are cheap and do not affect each other.
class Document {
 public:
  static constexpr std::ptrdiff_t kLargestFile = 1 << 20;

  Document();
  Document(Json root, std::string source);

  static Document read(const Host& host, const std::string& path);  // JSON if the name ends in .json, else YAML
  static Document parse_json(std::string_view text, const std::string& source);
  static Document parse_yaml(std::string text, const std::string& source);
  static Json parse_yaml_value(const std::string& text, const std::string& source);

  const Json& root() const { return *root_; }
  const std::string& source() const { return source_; }  // names the document in messages

  // A dotted `path` reaches into sections.
  void set(const std::string& path, const Json& value);
  void update(const Document& other);  // replaces whole sections
  void merge(const Document& other);   // changes only the keys that it names in each section
  void merge(const std::string& path, Json value);
  void erase(const std::string& path);
  void rename(const std::string& key, const std::string& new_key);

  std::string as_json() const;
  const std::string& repeated_key() const { return repeated_key_; }  // that its YAML sets twice, to one value
  std::string_view original_yaml() const { return yaml_ ? *yaml_ : std::string_view(); }

 private:
  Json& edit();

  std::shared_ptr<Json> root_;
  std::string source_;
  std::shared_ptr<const std::string> yaml_;
  std::string repeated_key_;
};

}  // namespace memplan
