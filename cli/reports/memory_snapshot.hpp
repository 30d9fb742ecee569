#pragma once

#include <string>

#include "simulator/analysis/report.hpp"

namespace memplan {

// How such a file starts. PyTorch's own start with `segments`.
inline constexpr std::string_view kSnapshotSignature{"\x80\x04}(X\r\0\0\0device_traces", 22};

// What `torch.cuda.memory._dump_snapshot` would write on the fullest rank, at the end of the run or at its failure. A
// tensor's frames are its operator, its module and its role.
std::string memory_snapshot(const Report& report);

}  // namespace memplan
