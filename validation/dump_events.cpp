// Takes the arguments of `memplan check`, and prints rank 0's tensor lifetimes in the tracer's format.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "cli/host/native_host.hpp"
#include "cli/options.hpp"
#include "model_specs/job/trainer.hpp"
#include "simulator/loops/training.hpp"
#include "trainers/registry.hpp"

namespace memplan {
namespace {

void dump(const Recording& recording) {
  for (const Event& event : recording.events) {
    if (event.kind == Event::Kind::phase) fmt::print("m\t0\t0\t{}\n", name_of(static_cast<Phase>(event.id)));
    if (event.kind == Event::Kind::step_end) fmt::print("m\t0\t0\tstep_end\n");
    if (event.place != Place::device || event.sign() == 0 || recording.is_workspace(event)) continue;
    const Origin& origin = recording.origins[event.id];
    fmt::print("{}\t{}\t{}\t{} {}[{}] {}\n", event.sign() > 0 ? 'a' : 'f', event.id, event.bytes, origin.op,
               name_of(origin.dtype), fmt::join(origin.shape, ", "),
               origin.module == kNoModule ? "" : recording.module_names[origin.module]);
  }
}

}  // namespace
}  // namespace memplan

int main(int argc, char** argv) try {
  const memplan::NativeHost host;
  const auto options = memplan::parse_options({argv + 1, argv + argc}, host);
  const memplan::Scenario scenario = memplan::resolve(memplan::read_sources(options.request, host));
  const memplan::Workload workload =
      memplan::exact_workloads(scenario, scenario.tokens.value_or(scenario.job.cutoff)).front();
  memplan::dump(memplan::record_training(scenario, workload, {.keeps_origins = true, .skips_repeats = false}));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 2;
}
