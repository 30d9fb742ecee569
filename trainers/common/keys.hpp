#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "model_specs/versions/version.hpp"
#include "support/document.hpp"
#include "support/errors.hpp"

namespace memplan {

class Fields;

// What an arguments.tsv says of a key: the field of a dataclass that the trainer's parser fills from it.
struct Argument {
  enum class Type { flag, whole, number, text, list, any };

  std::string library;
  Type type = Type::any;
  bool is_optional = false;
  bool is_on_by_default = false;
  std::string since;  // these two may be empty
  std::string until;

  bool is_in(Version version) const {
    return version >= parse_version(since) && (until.empty() || version < parse_version(until));
  }
};

// What a keys.tsv says of each key that one kind of document, or one section of it, may hold.
class KeyTable {
 public:
  // The rows of the tables in common/ for these sections, and then those in a trainer's own folder, which win.
  explicit KeyTable(const std::vector<std::string>& sections, const std::string& own_folder = "");

  // Refuses settings that change memory and are not modelled, and near misses of any that change it. It warns of other
  // unknown keys.
  void check(const Fields& fields, Warnings& warnings) const;

  bool knows(const std::string& key) const { return rules_.contains(key); }
  bool treats_as(const std::string& key, std::string_view treatment) const;
  bool moves_memory(const std::string& key) const { return knows(key) && !treats_as(key, "harmless"); }
  std::vector<std::string> keys() const;

  // A key may have passed from one library to another. The trainer's own comes last.
  std::span<const Argument> arguments(const std::string& key) const;

  // The keys of older releases, each with its present name.
  std::map<std::string, std::string> renamed() const;
  Document with_present_names(Document train) const;

 private:
  struct Rule {
    std::string treatment;
    std::string detail;
  };

  void add_arguments(const std::string& file);

  std::map<std::string, Rule> rules_;
  std::map<std::string, std::vector<Argument>> arguments_;
};

// Of a section that is the same for all trainers: `zero`, `fsdp` and the like.
const KeyTable& common_keys(const std::string& section);

}  // namespace memplan
