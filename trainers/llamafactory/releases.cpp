#include "trainers/llamafactory/releases.hpp"

#include <algorithm>

namespace memplan::llamafactory {

bool Release::marks_as_leaf(std::string_view experts_class) const {
  constexpr std::array<std::string_view, 4> kSince093 = {"Qwen2MoeSparseMoeBlock", "Qwen3MoeSparseMoeBlock",
                                                         "DeepseekV2Moe", "DeepseekV3MoE"};
  constexpr std::array<std::string_view, 4> kNotKnown = {"GlmMoeDsaMoE", "MiniMaxM2SparseMoeBlock", "MiMoV2FlashMoE",
                                                         "NemotronHMoE"};
  if (experts_class == "MixtralSparseMoeBlock") return since({0, 5});
  if (experts_class == "Llama4TextMoe") return since({0, 9, 3});
  if (experts_class == "Glm4MoeLiteMoE") return since({0, 9, 5});
  if (std::ranges::count(kNotKnown, experts_class) > 0) return false;
  return since({0, 9, std::ranges::count(kSince093, experts_class) > 0 ? 3 : 4});
}

const TrainerReleases& known_releases() {
  static const TrainerReleases kReleases("llamafactory", {"0.8", "0.9"});
  return kReleases;
}

}  // namespace memplan::llamafactory
