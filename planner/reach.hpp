#pragma once

#include <optional>
#include <vector>

#include "planner/choices.hpp"
#include "simulator/analysis/report.hpp"

// How far the leanest settings go.
namespace memplan {

inline constexpr Count kMostDevicesTried = 1024;

// The next round figure at or below `tokens`, which is within 3% of it; 0 if that is too short to train on.
Count round_cutoff(Count tokens);

struct Longest {
  Count cutoff = 0;
  Job job;  // that reaches it
};

// The longest round cutoff, up to `limit`, with which some settings fit; `known` if none is longer than that.
Longest longest_cutoff(const Choices& choices, Count known, Count limit, bool may_need_expansion);

// Past one node, each count is of whole nodes. The usual ones are powers of two, of devices and then of nodes.
enum class Counts { all, usual };

std::vector<Count> device_counts(const Sources& sources, Counts kind);

// The first layers are enough where the answer is simulated in full later.
enum class Proof { whole_model, first_layers };

// The fewest devices, from `least` on, on which some settings fit.
std::optional<Count> fewest_devices(const Sources& sources, const Constraints& constraints, Count least,
                                    Counts kind = Counts::all, Proof proof = Proof::whole_model);

// The settings that come the nearest to fitting, with the shortest samples that the user would accept.
std::optional<Report> nearest_miss(const Choices& choices, bool may_shorten);

}  // namespace memplan
