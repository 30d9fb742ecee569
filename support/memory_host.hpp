#pragma once

#include <istream>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "support/host.hpp"

namespace memplan {

// A host whose files are strings. It has no network, no variables, no programs and no threads.
class MemoryHost : public Host {
 public:
  // The paths start in the folder `/`.
  explicit MemoryHost(const std::map<std::string, std::string>& files = {});

  const std::map<std::string, std::string>& files() const { return files_; }  // by absolute path

  bool exists(const std::string& path) const override;
  std::unique_ptr<std::istream> open(const std::string& path) const override;
  std::unique_ptr<std::istream> standard_input() const override;
  std::vector<std::string> list(const std::string& folder) const override;
  std::string absolute(const std::string& path) const override;
  void write(const std::vector<OutputFile>& files, const std::vector<std::string>& inputs) override;

  Response download(const Download& /*request*/) const override { return {.failure = "there is no network here"}; }
  std::string variable(const std::string& /*name*/) const override { return ""; }
  std::vector<std::string> path_of_calling_python() const override { return {}; }
  std::vector<std::string> path_of_python3() const override { return {}; }
  std::string output_of(const char* /*command*/) const override { return ""; }
  std::size_t threads() const override { return 1; }
  void show_progress(const std::string& /*line*/) const override {}

 private:
  std::map<std::string, std::string> files_;
};

}  // namespace memplan
