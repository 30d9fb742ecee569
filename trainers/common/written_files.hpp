#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>

#include "support/errors.hpp"
#include "support/host.hpp"

namespace memplan {

// The world as a job finds it, once its script has written these files (`Launch::written`).
class WithWrittenFiles : public Host {
 public:
  using Files = std::map<std::string, std::optional<std::string>>;

  WithWrittenFiles(const Host& host, const Files& files) : host_(host), files_(files) {}

  bool exists(const std::string& path) const override { return find(path) != files_.end() || host_.exists(path); }

  std::unique_ptr<std::istream> open(const std::string& path) const override {
    const auto file = find(path);
    if (file == files_.end()) return host_.open(path);
    if (file->second) return std::make_unique<std::istringstream>(*file->second);
    throw InputError(
        path +
        ": the script writes this file, and only running it could tell with what; name a file that is already written");
  }

  void write(const std::vector<OutputFile>& /*files*/, const std::vector<std::string>& /*inputs*/) override {
    throw std::logic_error("reading a job writes no file");
  }

  std::unique_ptr<std::istream> standard_input() const override { return host_.standard_input(); }
  std::vector<std::string> list(const std::string& folder) const override { return host_.list(folder); }
  std::string absolute(const std::string& path) const override { return host_.absolute(path); }
  Response download(const Download& request) const override { return host_.download(request); }
  std::string variable(const std::string& name) const override { return host_.variable(name); }
  std::vector<std::string> path_of_calling_python() const override { return host_.path_of_calling_python(); }
  std::vector<std::string> path_of_python3() const override { return host_.path_of_python3(); }
  std::string output_of(const char* command) const override { return host_.output_of(command); }
  std::size_t threads() const override { return host_.threads(); }
  void show_progress(const std::string& line) const override { host_.show_progress(line); }

 private:
  Files::const_iterator find(const std::string& path) const {
    if (files_.empty() || path.empty()) return files_.end();
    return files_.find(std::filesystem::path(host_.absolute(path)).lexically_normal());
  }

  const Host& host_;
  const Files& files_;
};

}  // namespace memplan
