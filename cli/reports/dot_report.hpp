#pragma once

#include <string>

#include "simulator/analysis/report.hpp"

namespace memplan {

// Every drawing has this in its caption.
inline constexpr std::string_view kDotSignature = "blue: forward, green: recomputation";

// Graphviz source for the fullest rank's last layer in the last micro-step. Operators are vertices, in the order in
// which they run. A tensor has an edge from the operator that makes it to each one that reads it.
std::string report_as_dot(const Report& report);

}  // namespace memplan
