#include "support/host.hpp"

#include "support/errors.hpp"

namespace memplan {

std::string read_start(const Host& host, const std::string& path, std::size_t most_bytes) {
  const std::unique_ptr<std::istream> file = host.open(path);
  if (!file) return "";
  std::string text(most_bytes, '\0');
  text.resize(file->read(text.data(), std::ssize(text)).gcount());
  return text;
}

std::unique_ptr<std::istream> open_file(const Host& host, const std::string& path) {
  std::unique_ptr<std::istream> file = host.open(path);
  if (!file) throw InputError(path + ": cannot be read as a file; check the path");
  return file;
}

}  // namespace memplan
