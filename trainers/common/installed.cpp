#include "trainers/common/installed.hpp"

#include <filesystem>

#include "support/errors.hpp"
#include "support/text.hpp"
#include "trainers/common/versions.hpp"

namespace memplan {
namespace {

namespace fs = std::filesystem;

// From folders such as `liger_kernel-0.8.0.dist-info`. As in Python, the earlier on the path wins.
Versions versions_on(const std::vector<std::string>& path, const Host& host) {
  Versions names;
  for (const std::string& library : stack_libraries()) names[squeezed(library)] = library;
  Versions found;
  for (const std::string& folder : path) {
    for (const std::string& entry : host.list(folder)) {
      if (!entry.ends_with(".dist-info") && !entry.ends_with(".egg-info")) continue;
      const std::vector<std::string> parts = split(fs::path(entry).stem().string(), '-');
      const auto library = names.find(squeezed(parts.front()));
      if (parts.size() > 1 && library != names.end() && is_version(parts[1])) found.emplace(library->second, parts[1]);
    }
  }
  return found;
}

// PYTHONPATH, and the packages beside each folder of programs.
std::vector<std::string> likely_folders(const Host& host) {
  std::vector<std::string> folders = split(host.variable("PYTHONPATH"), ':');
  for (const std::string& programs : split(host.variable("PATH") + ':' + host.variable("HOME") + "/.local/bin", ':')) {
    const fs::path lib = fs::path(programs) / "../lib";
    for (const std::string& name : host.list(lib)) {
      if (name.starts_with("python3")) {
        folders.insert(folders.end(), {lib / name / "site-packages", lib / name / "dist-packages"});
      }
    }
  }
  return folders;
}

}  // namespace

Versions installed_versions(const Host& host) {
  Versions installed = versions_on(host.path_of_calling_python(), host);
  if (installed.empty()) installed = versions_on(host.path_of_python3(), host);
  if (!installed.empty()) return installed;
  throw InputError(
      "--stack installed: this Python environment has no transformers, torch or trainer; activate the job's, "
      "or name the versions");
}

Versions versions_beside(const std::string& trainer, const Host& host) {
  Versions installed = versions_on(host.path_of_calling_python(), host);
  if (installed.contains(trainer)) return installed;
  // Starting Python takes longer than a whole check, so it is asked only if the trainer is where it may look.
  if (!versions_on(likely_folders(host), host).contains(trainer)) return {};
  installed = versions_on(host.path_of_python3(), host);
  return installed.contains(trainer) ? installed : Versions();
}

}  // namespace memplan
