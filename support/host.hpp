#pragma once

#include <istream>
#include <memory>
#include <string>
#include <vector>

namespace memplan {

struct OutputFile {
  std::string option;  // that asks for it
  std::string path;
  std::string content;
  bool is_private = false;  // Only its owner may read it.
  std::string copied_from;  // Whoever may not read that file may not read this one.
  bool is_removed = false;  // The file is deleted, and nothing is written.
};

struct Download {
  std::string url;
  std::string token;  // It is sent only to the first host, and not to one that the request is redirected to.
  double seconds = 0;
  std::size_t most_bytes = 0;
};

struct Response {
  long status = 0;  // 0 if there was no whole answer
  std::string body;
  std::string failure;
};

// All that the libraries know of the world around them. The program's host is in cli/, and MemoryHost has no world.
class Host {
 public:
  virtual ~Host() = default;

  virtual bool exists(const std::string& path) const = 0;
  // Null unless the path is a file that can be read.
  virtual std::unique_ptr<std::istream> open(const std::string& path) const = 0;
  virtual std::unique_ptr<std::istream> standard_input() const = 0;
  // The names in a folder; none if it cannot be read.
  virtual std::vector<std::string> list(const std::string& folder) const = 0;
  virtual std::string absolute(const std::string& path) const = 0;
  // Writes all of the files or none, and refuses to overwrite one of the `inputs`.
  virtual void write(const std::vector<OutputFile>& files, const std::vector<std::string>& inputs) = 0;

  virtual Response download(const Download& request) const = 0;

  // Of memplan's own environment, and not the job's. Empty if it is not set.
  virtual std::string variable(const std::string& name) const = 0;
  // The import path of the Python that calls memplan, if one does, and that of the `python3` command.
  virtual std::vector<std::string> path_of_calling_python() const = 0;
  virtual std::vector<std::string> path_of_python3() const = 0;

  // What one of memplan's own shell commands prints; empty if it fails.
  virtual std::string output_of(const char* command) const = 0;

  // With 1, `run_all` starts no thread.
  virtual std::size_t threads() const = 0;
  // Shows one line in place of the last, if someone is watching.
  virtual void show_progress(const std::string& line) const = 0;
};

// The first so many bytes of a file; empty if it cannot be read.
std::string read_start(const Host& host, const std::string& path, std::size_t most_bytes);

// As `Host::open`, but a file that cannot be read is an InputError.
std::unique_ptr<std::istream> open_file(const Host& host, const std::string& path);

}  // namespace memplan
