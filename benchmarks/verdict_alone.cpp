// Takes the arguments of `memplan check`, and does the least that a verdict takes: it reads the job, records it once
// and replays it. Exits with 0 if the job fits, and with 1 if not.

#include <cstdio>

#include "cli/host/native_host.hpp"
#include "cli/options.hpp"
#include "model_specs/job/trainer.hpp"
#include "simulator/analysis/verdict.hpp"
#include "trainers/registry.hpp"

int main(int argc, char** argv) try {
  using namespace memplan;
  const NativeHost host;
  const auto options = parse_options({argv + 1, argv + argc}, host);
  return try_out(resolve(read_sources(options.request, host))).fits ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 2;
}
