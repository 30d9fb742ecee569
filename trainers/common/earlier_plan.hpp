#pragma once

#include <string>
#include <vector>

#include "support/host.hpp"

namespace memplan {

// Lists the files, with a checksum of each, in launch.sh, which is the last of them. By that list, an earlier plan's
// files are replaced or removed, and one that has been edited since is first copied to `NAME.bak`. Any other file in
// the way is refused.
std::vector<OutputFile> replacing_earlier_plan(std::vector<OutputFile> files, const std::string& folder,
                                               const Host& host);

}  // namespace memplan
