#pragma once

#include <memory>

#include "model_specs/job/dataset.hpp"
#include "model_specs/job/request.hpp"
#include "model_specs/job/scenario.hpp"
#include "model_specs/job/sources.hpp"
#include "support/host.hpp"
#include "trainers/common/schedule.hpp"

namespace memplan {

// Null unless the request names a lengths file.
std::shared_ptr<const Dataset> read_lengths(const Request& request, const PictureSizer& pictures, UnseenData unseen,
                                            const Host& host);

// Gives the scenario its dataset and the order of the samples, and warns where the file does not match the job.
void apply_dataset(const Sources& sources, const OwnSampling& sampling, Scenario& scenario);

}  // namespace memplan
