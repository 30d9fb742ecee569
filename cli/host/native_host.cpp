#include "cli/host/native_host.hpp"

#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <thread>

#include "cli/host/http.hpp"
#include "cli/host/output_files.hpp"
#include "support/text.hpp"

namespace memplan {

namespace fs = std::filesystem;

bool NativeHost::exists(const std::string& path) const {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

std::unique_ptr<std::istream> NativeHost::open(const std::string& path) const {
  std::error_code unreadable;
  auto file = std::make_unique<std::ifstream>(path, std::ios::binary);
  return *file && !fs::is_directory(path, unreadable) ? std::move(file) : nullptr;
}

std::unique_ptr<std::istream> NativeHost::standard_input() const {
  return std::make_unique<std::istream>(std::cin.rdbuf());
}

std::vector<std::string> NativeHost::list(const std::string& folder) const {
  std::vector<std::string> names;
  std::error_code unreadable;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, unreadable)) {
    names.push_back(entry.path().filename());
  }
  return names;
}

std::string NativeHost::absolute(const std::string& path) const { return fs::absolute(path); }

void NativeHost::write(const std::vector<OutputFile>& files, const std::vector<std::string>& inputs) {
  write_files(files, inputs);
}

Response NativeHost::download(const Download& request) const { return http_get(request); }

std::string NativeHost::variable(const std::string& name) const {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? value : "";
}

// The working folder, which Python puts first, is left out.
std::vector<std::string> NativeHost::path_of_python3() const {
  return split(output_of(R"(python3 -c 'import sys; print("\n".join(sys.path[1:]))')"), '\n');
}

std::string NativeHost::output_of(const char* command) const {
  const std::string quiet = std::string(command) + " 2>/dev/null";
  std::unique_ptr<FILE, int (*)(FILE*)> pipe(popen(quiet.c_str(), "r"), pclose);  // NOLINT(bugprone-command-processor)
  if (!pipe) return "";
  std::string text(1 << 16, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), pipe.get()));
  return pclose(pipe.release()) == 0 ? text : "";
}

std::size_t NativeHost::threads() const { return std::thread::hardware_concurrency(); }

void NativeHost::show_progress(const std::string& line) const {
  if (shows_progress_) fmt::print(stderr, "{}\r", line);
}

}  // namespace memplan
