// libFuzzer's target for the readers of logs and lengths files.

#include <cstdint>
#include <sstream>

#include "model_specs/job/dataset.hpp"
#include "planner/diagnosis/diagnosis.hpp"
#include "support/fields.hpp"
#include "trainers/common/log_marks.hpp"
#include "trainers/common/transformers_trainer.hpp"
#include "trainers/common/versions.hpp"
#include "trainers/registry.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) try {
  using namespace memplan;
  const std::string text(reinterpret_cast<const char*>(data), size);
  std::istringstream log(text);
  diagnose(read_log(log, stack_libraries(), log_marks()), *trainers().front());
  const ModelSpec model{.vision = VisionSpec{.patch = 14, .frames = 2, .merge = 2}};
  std::istringstream lengths(text);
  read_dataset(lengths, "lengths", PictureSizer({.most_image_pixels = 1 << 19, .most_frame_pixels = 1 << 16}, model),
               {});
  return 0;
} catch (const memplan::InputError&) {
  return 0;
}
