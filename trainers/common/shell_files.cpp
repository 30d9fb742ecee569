#include "trainers/common/shell_files.hpp"

#include <algorithm>
#include <filesystem>

#include "support/errors.hpp"
#include "support/text.hpp"
#include "trainers/common/shell_arithmetic.hpp"
#include "trainers/common/shell_text.hpp"
#include "trainers/common/shell_words.hpp"

namespace memplan {
namespace {

constexpr std::size_t kLongestScript = 1 << 20;
constexpr std::size_t kLongestFirstLine = 128;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

}  // namespace

bool has_script_ending(const std::string& path) {
  return is_among(lowercase(std::filesystem::path(path).extension().string()), ".sh .bash .zsh .slurm .sbatch");
}

bool is_shell_script(const std::string& path, const Host& host) {
  if (has_script_ending(path)) return true;
  // The start of a pipe could not be read a second time.
  if (path.starts_with("/dev/") || path.starts_with("/proc/") ||
      is_among(std::filesystem::path(path).extension().string(), ".yaml .yml .json")) {
    return false;
  }
  const std::string start = read_start(host, path, kLongestFirstLine);
  return matches(start.substr(0, start.find('\n')), "*#!*/*sh*");
}

std::string read_script(const std::string& path, const Host& host) {
  std::string text = read_start(host, path, kLongestScript + 1);
  if (text.size() > kLongestScript) throw InputError(path + ": too large for a shell script");
  if (text.find('\0') != std::string::npos || as_written(text) != text) {
    throw InputError(path + ": this is UTF-16 or not text, which a shell does not read; save it as UTF-8");
  }
  return text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

bool sets_up_tools(const std::string& path) {
  return is_among(std::filesystem::path(path).filename().string(),
                  "activate conda.sh mamba.sh set_env.sh modules.sh lmod.sh .bashrc .zshrc .bash_profile .profile "
                  "bashrc profile network_turbo");
}

Environment slurm_variables(const std::string& script) {
  Environment variables;
  for (std::string line : split(script, '\n')) {
    if (!line.starts_with("#SBATCH")) continue;
    std::ranges::replace(line, '=', ' ');
    std::vector<std::string> words = split(line, ' ');
    std::erase(words, "");
    if (words.size() < 3) continue;
    const std::string number = words[2].substr(words[2].rfind(':') + 1);  // as in `gpu:a100:8`
    if (!as_integer(number)) continue;
    if (is_among(words[1], "--nodes -N")) variables["SLURM_NNODES"] = variables["SLURM_JOB_NUM_NODES"] = number;
    if (words[1] == "--gpus-per-node") variables["SLURM_GPUS_PER_NODE"] = words[2];
    if (words[1] == "--gpus-per-node" || (words[1] == "--gres" && words[2].starts_with("gpu"))) {
      variables["SLURM_GPUS_ON_NODE"] = number;
    }
  }
  return variables;
}

std::vector<std::string> files_written_by(std::span<const std::string> words) {
  if (is_among(words.front(), "cp mv")) return {words.back()};
  const bool is_in_place = is_among(words.front(), "sed yq perl") && std::ranges::any_of(words, [](const auto& word) {
                             return matches(word, "-*i*") && word.find(' ') == std::string::npos;
                           });
  if (words.front() != "tee" && !is_in_place) return {};
  return {words.begin() + 1, words.end()};
}

}  // namespace memplan
