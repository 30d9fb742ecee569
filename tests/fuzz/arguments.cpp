// libFuzzer's target for the parsers of overrides, pasted commands, variables and versions. Each line is an argument.

#include <cstdint>
#include <cstdlib>

#include "model_specs/job/request.hpp"
#include "model_specs/job/scenario.hpp"
#include "model_specs/job/trainer.hpp"
#include "support/memory_host.hpp"
#include "support/text.hpp"
#include "trainers/common/pasted_command.hpp"
#include "trainers/registry.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) try {
  using namespace memplan;

  std::vector<std::string> lines = split({reinterpret_cast<const char*>(data), size}, '\n');
  Request request{.device = "a100-80gb", .stack = lines.front()};
  lines.erase(lines.begin());
  const MemoryHost host;
  add_pasted_command(lines, host, request);
  request.pasted_overrides.insert(request.pasted_overrides.begin(), "model_name_or_path=Qwen3-0.6B");
  resolve(read_sources(request, host));
  return 0;
} catch (const memplan::InputError&) {
  return 0;
}
