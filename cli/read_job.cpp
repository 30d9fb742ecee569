#include "cli/read_job.hpp"

#include <nlohmann/json.hpp>

#include "trainers/common/environment.hpp"
#include "trainers/common/transformers_trainer.hpp"
#include "trainers/common/written_files.hpp"
#include "trainers/registry.hpp"

namespace memplan {

std::string job_as_read(const Request& request, const Host& host) {
  const Document settings = read_settings(request, WithWrittenFiles(host, request.launch.written));
  const TransformersTrainer& trainer = likeliest_trainer(request.trainer, settings, request.command);
  std::vector<std::string> files = request.launch.shell_scripts;
  if (!request.config.empty()) files.push_back(request.config);
  const Json job = {{"trainer", trainer.id()},
                    {"name", trainer.name()},
                    {"command", request.command},
                    {"settings", settings.root()},
                    {"environment", read_environment(request.environment)},
                    {"folder", request.launch.folder},
                    {"files", files}};
  return job.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace memplan
