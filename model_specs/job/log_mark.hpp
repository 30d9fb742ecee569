#pragma once

#include <string>

namespace memplan {

// Something that shows whose log it is.
struct LogMark {
  std::string text;  // in lower case, without white space, and of at least four letters
  std::string trainer;
  std::string command;     // of that trainer, if the mark shows it too
  std::string version_of;  // the library whose version follows the text, if one does
};

}  // namespace memplan
