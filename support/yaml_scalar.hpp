#pragma once

#include <string>

#include "support/document.hpp"

namespace memplan {

// An unquoted scalar, with the type that YAML 1.1 gives it, as PyYAML's resolver.py reads that: `8_192` is a number,
// `0200` is octal, and `tRue` is text. A number may have an exponent and no point, as in OmegaConf's get_yaml_loader.
Json typed_scalar(const std::string& text);

}  // namespace memplan
