#include "support/memory_host.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <set>
#include <sstream>

#include "support/errors.hpp"

namespace memplan {
namespace {

std::string from_root(const std::string& path) { return (std::filesystem::path("/") / path).lexically_normal(); }

}  // namespace

MemoryHost::MemoryHost(const std::map<std::string, std::string>& files) {
  for (const auto& [path, content] : files) files_[from_root(path)] = content;
}

bool MemoryHost::exists(const std::string& path) const {
  return files_.contains(from_root(path)) || !list(path).empty();
}

std::unique_ptr<std::istream> MemoryHost::open(const std::string& path) const {
  const auto found = files_.find(from_root(path));
  return found == files_.end() ? nullptr : std::make_unique<std::istringstream>(found->second);
}

std::unique_ptr<std::istream> MemoryHost::standard_input() const { return std::make_unique<std::istringstream>(); }

std::vector<std::string> MemoryHost::list(const std::string& folder) const {
  if (folder.empty()) return {};
  const std::string prefix = from_root(folder + '/');
  std::set<std::string> names;
  for (const auto& [path, content] : files_) {
    if (path.starts_with(prefix)) {
      names.insert(path.substr(prefix.size(), path.find('/', prefix.size()) - prefix.size()));
    }
  }
  return {names.begin(), names.end()};
}

std::string MemoryHost::absolute(const std::string& path) const { return from_root(path); }

void MemoryHost::write(const std::vector<OutputFile>& files, const std::vector<std::string>& inputs) {
  for (const OutputFile& file : files) {
    const auto input = std::ranges::find(inputs, from_root(file.path), from_root);
    if (input == inputs.end()) continue;
    throw InputError(fmt::format("{}: would overwrite the input {}; name another place", file.option, *input));
  }
  for (const OutputFile& file : files) {
    files_[from_root(file.path)] = file.content;
    if (file.is_removed) files_.erase(from_root(file.path));
  }
}

}  // namespace memplan
