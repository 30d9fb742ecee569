#pragma once

#include <optional>
#include <string>

#include "support/document.hpp"
#include "support/fields.hpp"
#include "support/host.hpp"

namespace memplan {

// Where the paths in a config are looked for: in the working folder, and then beside the config.
struct ConfigFolder {
  ConfigFolder(const Host& host, const std::string& config, std::string working);

  std::string locate(const std::string& path) const;            // empty if it is in neither
  std::optional<Document> find(const std::string& path) const;  // likewise

  // The section that a key holds, or the file that it names. Empty if the key is absent.
  std::optional<Document> find_section(const Fields& fields, const std::string& key) const;

  const Host& host;
  std::string folder;
  std::string working;  // if a pasted command changes to it
};

}  // namespace memplan
