#pragma once

#include <istream>
#include <memory>
#include <string>
#include <vector>

#include "support/host.hpp"

namespace memplan {

// This machine: its files, its network and its cores.
class NativeHost final : public Host {
 public:
  // `python_path` is that of the interpreter that calls memplan, if one does.
  explicit NativeHost(std::vector<std::string> python_path = {}, bool shows_progress = false)
      : python_path_(std::move(python_path)), shows_progress_(shows_progress) {}

  bool exists(const std::string& path) const override;
  std::unique_ptr<std::istream> open(const std::string& path) const override;
  std::unique_ptr<std::istream> standard_input() const override;
  std::vector<std::string> list(const std::string& folder) const override;
  std::string absolute(const std::string& path) const override;
  void write(const std::vector<OutputFile>& files, const std::vector<std::string>& inputs) override;
  Response download(const Download& request) const override;
  std::string variable(const std::string& name) const override;
  std::vector<std::string> path_of_calling_python() const override { return python_path_; }
  std::vector<std::string> path_of_python3() const override;
  std::string output_of(const char* command) const override;
  std::size_t threads() const override;
  void show_progress(const std::string& line) const override;

 private:
  std::vector<std::string> python_path_;
  bool shows_progress_;
};

}  // namespace memplan
