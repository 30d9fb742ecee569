#include "trainers/common/earlier_plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>

#include "support/errors.hpp"
#include "support/secrets.hpp"
#include "trainers/common/launch_script.hpp"

namespace memplan {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kEntry = "# memplan wrote ";
constexpr std::size_t kLargestFile = 1 << 23;

// The checksum is FNV-1a, which is the same on every machine, as std::hash is not.
std::string entry(const std::string& name, const std::string& content) {
  std::uint32_t hash = 2166136261U;
  for (const unsigned char byte : content) hash = (hash ^ byte) * 16777619U;
  return fmt::format("{}{} {:08x}\n", kEntry, name, hash);
}

std::string without_list(std::string script) {
  const std::size_t start = kScriptOpening.size();
  while (script.compare(start, kEntry.size(), kEntry) == 0) {
    script.erase(start, std::min(script.find('\n', start), script.size()) + 1 - start);
  }
  return script;
}

std::string free_backup_name(const std::string& path, const Host& host) {
  std::string name = path + ".bak";
  for (int number = 2; host.exists(name); ++number) name = fmt::format("{}.bak{}", path, number);
  return name;
}

}  // namespace

std::vector<OutputFile> replacing_earlier_plan(std::vector<OutputFile> files, const std::string& folder,
                                               const Host& host) {
  std::string list;
  for (const OutputFile& file : files) list += entry(fs::path(file.path).filename(), file.content);
  files.back().content.insert(kScriptOpening.size(), list);

  const std::string script = read_start(host, fs::path(folder) / "launch.sh", kLargestFile);
  const bool is_plan = script.starts_with(kScriptOpening);
  // Folders of the first release have no list, and no requirements.txt.
  const bool has_list = script.find(kEntry) != std::string::npos;
  for (const std::string name : {"train.yaml", "ds_config.json", "accelerate.yaml", "requirements.txt", "launch.sh"}) {
    const std::string path = fs::path(folder) / name;
    if (!host.open(path)) continue;
    const bool is_replaced = std::ranges::count(files, path, &OutputFile::path) > 0;
    const bool is_ours = is_plan && (has_list ? script.find(std::string(kEntry) + name + ' ') != std::string::npos
                                              : name != "requirements.txt");
    if (!is_ours && is_replaced) {
      throw InputError(
          fmt::format("--out: would overwrite {}, which memplan did not write; name another folder", path));
    }
    if (!is_ours) continue;
    const std::string content = read_start(host, path, kLargestFile);
    if (content.size() == kLargestFile) {
      throw InputError(fmt::format("--out: {} is no longer a plan's file; name another folder", path));
    }
    if (script.find(entry(name, name == "launch.sh" ? without_list(content) : content)) == std::string::npos) {
      files.push_back({"--out", free_backup_name(path, host), content, holds_secret(content), path});
    }
    if (!is_replaced) files.push_back({.option = "--out", .path = path, .is_removed = true});
  }
  return files;
}

}  // namespace memplan
