#include "trainers/common/config_folder.hpp"

#include <filesystem>

namespace memplan {

ConfigFolder::ConfigFolder(const Host& host, const std::string& config, std::string working)
    : host(host), folder(std::filesystem::path(config).parent_path()), working(std::move(working)) {}

std::string ConfigFolder::locate(const std::string& path) const {
  for (const std::filesystem::path start : {working, folder}) {
    if (host.exists(start / path)) return start / path;
  }
  return "";
}

std::optional<Document> ConfigFolder::find(const std::string& path) const {
  const std::string place = locate(path);
  return place.empty() ? std::nullopt : std::optional(Document::read(host, place));
}

std::optional<Document> ConfigFolder::find_section(const Fields& fields, const std::string& key) const {
  if (!fields.has(key)) return std::nullopt;
  if (fields.is_section(key)) return fields.section_as_document(key);
  if (std::optional<Document> found = find(fields.text(key))) return found;
  fields.fail(key, "no such file in the working folder or beside the config; correct the path");
}

}  // namespace memplan
