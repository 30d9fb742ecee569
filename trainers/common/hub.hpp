#pragma once

#include <optional>
#include <string>

#include "model_specs/hardware/cluster.hpp"
#include "support/document.hpp"
#include "support/host.hpp"

// Finds the config.json of a model that is named by its Hub id. Nothing else of a model is ever read.
namespace memplan {

struct HubModel {
  std::string id;
  std::string revision;
  std::string cache;  // these two, if the config names them
  std::string token;
};

// The job's own variables, and behind them memplan's, which the job would inherit.
struct HubVariables {
  const Host& host;
  const Environment& environment;

  std::string text(const std::string& name, const std::string& fallback = "") const;
  std::string path(const std::string& name, const std::string& fallback) const;  // with `~` and `$NAME` filled in
  bool is_on(const std::string& name) const;
};

bool is_hub_id(const std::string& name);

std::string hugging_face_home(const HubVariables& variables);

// In the cache of the hub that the job uses, and then in the other's.
std::optional<Document> cached_config(const HubVariables& variables, const HubModel& model);

// From Hugging Face, or under USE_MODELSCOPE_HUB from ModelScope. If there is none, `failure` says why.
std::optional<Document> downloaded_config(const HubVariables& variables, const HubModel& model, std::string& failure);

}  // namespace memplan
