#pragma once

#include "model_specs/hardware/cluster.hpp"
#include "model_specs/job/request.hpp"
#include "support/errors.hpp"
#include "support/host.hpp"

namespace memplan {

// Gives a request that names no device this machine's cards and RAM. Unless the request counts the devices, the job
// takes all that it can see, as its launcher would.
void take_local_devices(const Host& host, Request& request);

void warn_of_local_devices(const Cluster& cluster, Warnings& warnings);

}  // namespace memplan
