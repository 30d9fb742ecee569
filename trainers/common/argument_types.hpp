#pragma once

#include <string>

#include "support/document.hpp"
#include "trainers/common/keys.hpp"

namespace memplan {

// The value that argparse makes of a flag's text (transformers' hf_argparser.py,
// HfArgumentParser._parse_dataclass_field). `where` names the flag in the error.
Json parse_argument(const std::string& key, const std::string& text, const KeyTable& keys, const std::string& where);

// argparse does the same to a default that is text, which is how TRL applies its config.
Document with_parsed_text(Document train, const KeyTable& keys);

// HfArgumentParser.parse_dict converts nothing, so that `"false"` is true and `"8"` is no number. This refuses each
// value that memory depends on and that is not of its field's type.
void check_types(const Document& train, const KeyTable& keys);

// Refuses what Python's YAML readers do not take and yaml-cpp does, and keys that no trainer can have.
void check_syntax(const Document& config);

}  // namespace memplan
