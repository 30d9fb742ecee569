#include "cli/host/output_files.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "support/errors.hpp"

namespace memplan {
namespace {

namespace fs = std::filesystem;

fs::path partial(const fs::path& path) { return fmt::format("{}.{}.partial", path.string(), getpid()); }

// Where the file really goes, once its folder is there: `new/..` or a link could hide an input.
fs::path free_place(const OutputFile& file, const std::vector<std::string>& inputs) {
  fs::create_directories(fs::absolute(file.path).parent_path());
  const fs::path path = fs::weakly_canonical(fs::absolute(file.path));
  if (fs::exists(path) && !fs::is_regular_file(path)) {
    throw InputError(fmt::format("{}: {} is {}; name another", file.option, file.path,
                                 fs::is_directory(path) ? "a folder" : "no plain file"));
  }
  for (const std::string& input : inputs) {
    if (std::error_code absent; !fs::equivalent(path, input, absent)) continue;
    throw InputError(fmt::format("{}: would overwrite the input {}; name another place", file.option, input));
  }
  return path;
}

// The file is closed to others before it has any content.
void write_partial(const fs::path& path, const OutputFile& file) {
  std::ofstream stream(partial(path), std::ios::binary);
  if (!stream) throw fs::filesystem_error("open", std::error_code(errno, std::generic_category()));
  std::error_code absent;
  fs::perms allowed = fs::status(partial(path)).permissions() & fs::status(file.copied_from, absent).permissions() &
                      fs::status(path, absent).permissions();
  if (file.is_private) allowed &= fs::perms::owner_all;
  allowed |= fs::perms::owner_read | fs::perms::owner_write;
  if (file.content.starts_with("#!")) {
    allowed |= fs::perms::owner_exec |
               ((allowed & fs::perms::group_read) != fs::perms::none ? fs::perms::group_exec : fs::perms::none);
  }
  fs::permissions(partial(path), allowed);
  stream << file.content;
  stream.close();
  if (!stream) throw fs::filesystem_error("write", std::error_code(errno, std::generic_category()));
}

}  // namespace

void write_files(const std::vector<OutputFile>& files, const std::vector<std::string>& inputs) {
  std::map<fs::path, const OutputFile*> places;
  const OutputFile* present = nullptr;
  try {
    for (const OutputFile& file : files) {
      present = &file;
      if (places.emplace(free_place(file, inputs), &file).second) continue;
      throw InputError(fmt::format("{}: {} would be written twice; name another", file.option, file.path));
    }
    for (const auto& [path, file] : places) {
      if (!file->is_removed) write_partial(path, *(present = file));
    }
    for (const auto& [path, file] : places) {
      if (!file->is_removed) fs::rename(partial(path), path);
    }
    for (const auto& [path, file] : places) {
      if (file->is_removed) fs::remove(file->path);
    }
  } catch (const fs::filesystem_error& error) {
    std::error_code absent;
    for (const auto& [path, file] : places) fs::remove(partial(path), absent);
    throw InputError(fmt::format("{} {}: {}; name a place that can be written", present->option, present->path,
                                 error.code().message()));
  }
}

}  // namespace memplan
