#include "trainers/swift/media.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "support/text.hpp"
#include "trainers/swift/keys.hpp"
#include "trainers/swift/releases.hpp"

namespace memplan::swift {
namespace {

bool is_yes(const std::string& value) {
  constexpr std::array kYes = {"1", "true", "t", "yes", "y", "on"};
  return std::ranges::count(kYes, lowercase(value)) > 0;
}

// template/templates/qwen.py, Qwen2_5OmniTemplate.init_env_args. qwen_omni_utils takes two frames a second by default.
MediaRequest request_with_sound(const Sources& sources) {
  if (!sources.model->audio) return sources.media;
  Environment environment = sources.environment;
  add_own_variables(sources.train, environment);
  if (!is_yes(environment["USE_AUDIO_IN_VIDEO"])) return sources.media;
  const double rate = environment["FPS"].empty() ? 2 : parse_number(environment["FPS"]).value_or(0);
  if (!(rate >= 0.001)) throw InputError("FPS: write a number of frames a second, from 0.001 up");
  return with_sound_of_video(sources.media, rate);
}

}  // namespace

const std::vector<std::string>& own_variables() {
  static const std::vector<std::string> kNames = split(
      "MAX_PIXELS MIN_PIXELS IMAGE_MAX_TOKEN_NUM IMAGE_MIN_TOKEN_NUM VIDEO_MAX_PIXELS VIDEO_MIN_PIXELS "
      "VIDEO_MAX_TOKEN_NUM VIDEO_MIN_TOKEN_NUM FPS_MAX_FRAMES CELOSS_PARALLEL_SIZE USE_HF SWIFT_SINGLE_DEVICE_MODE "
      "MAX_NUM INPUT_SIZE USE_AUDIO_IN_VIDEO FPS ENABLE_AUDIO_OUTPUT",
      ' ');
  return kNames;
}

Count variable_count(const Environment& environment, const std::string& name, Count fallback, Range range) {
  const auto found = environment.find(name);
  if (found == environment.end() || found->second.empty()) return fallback;
  const bool is_whole = found->second.find_first_not_of("0123456789") == std::string::npos;
  const double number = is_whole ? parse_number(found->second).value_or(-1) : -1;
  if (number < static_cast<double>(range.least) || number > static_cast<double>(range.most)) {
    throw InputError(
        fmt::format("{}={:.40}: write a whole number from {} to {}", name, found->second, range.least, range.most));
  }
  return static_cast<Count>(number);
}

// model/models/qwen.py, compat_qwen_vl_utils and patch_qwen_vl_utils, over the defaults of qwen_vl_utils 0.0.14.
PictureLimits read_picture_limits(const Sources& sources) {
  constexpr Count kMostPixels = Count{1} << 32;
  if (!sources.model->vision) return {};
  const VisionSpec& tower = *sources.model->vision;
  const Count of_token = tower.patch * tower.merge * tower.patch * tower.merge;
  Environment environment = sources.environment;
  add_own_variables(sources.train, environment);
  const auto pixels = [&](const char* in_tokens, const char* in_pixels, Count usual_tokens) {
    const Count tokens = variable_count(environment, in_pixels, usual_tokens * of_token, {1, kMostPixels}) / of_token;
    return of_token * variable_count(environment, in_tokens, std::max<Count>(tokens, 1), {1, kMostPixels / of_token});
  };
  const Count most = pixels("IMAGE_MAX_TOKEN_NUM", "MAX_PIXELS", 16384);
  std::optional<Count> tiles;
  if (tower.kind == VisionSpec::Kind::intern) {  // template/templates/internvl.py, InternvlTemplate.init_env_args
    tiles = variable_count(environment, "MAX_NUM", 12, {1, 1024});
    if (const Count side = tower.fixed_side * tower.patch;
        variable_count(environment, "INPUT_SIZE", side, {1, 4096}) != side) {
      throw InputError(fmt::format("INPUT_SIZE: only the model's own tiles of {} pixels are modelled", side));
    }
  }
  return {.least_image_pixels = pixels("IMAGE_MIN_TOKEN_NUM", "MIN_PIXELS", 4),
          .most_image_pixels = std::min(most, Fields(sources.train).count("max_pixels", most, {1, kMostPixels})),
          .most_frame_pixels = pixels("VIDEO_MAX_TOKEN_NUM", "VIDEO_MAX_PIXELS", 768),
          .most_frames = variable_count(environment, "FPS_MAX_FRAMES", 768, {1, 1 << 20}),
          .most_tiles = tiles};
}

// model/models/qwen.py, Qwen2_5OmniLoader.get_config.
bool leaves_out_speech(const Sources& sources) {
  Environment environment = sources.environment;
  add_own_variables(sources.train, environment);
  const std::string& value = environment["ENABLE_AUDIO_OUTPUT"];
  return !value.empty() && !is_yes(value);
}

// template/templates/qwen.py, _post_encode. Qwen3-VL's tower also feeds the decoder's layers, so it stays in the model.
bool is_embedded_ahead(const ModelSpec& model) {
  return model.vision && model.vision->places_patches() && model.vision->deepstack_blocks.empty();
}

Media read_media(const Sources& sources) {
  const ModelSpec& model = *sources.model;
  const MediaRequest request = request_with_sound(sources);
  if (!model.vision) {
    if (!request.asks_for_pictures()) return {};
    throw InputError("--image-size, --images, --video-frames, --audio-seconds: " + model.name + " takes only text");
  }
  const VisionSpec& tower = *model.vision;
  if (request.video_frames && tower.frames == 1) {
    throw InputError("--video-frames: video is not modelled for " + model.name);
  }
  Media media = media_of(request, read_picture_limits(sources), tower, sources.tokens.has_value());
  // template/base.py, _get_inputs_embeds_hf, shows the tower a black picture where a batch has none, and
  // model/models/qwen.py, _compat_qwen3_vl_mixed_data, does so for Qwen3-VL under DeepSpeed, and in a few releases
  // always.
  const Release release(sources.stack);
  const bool is_patched = sources.deepspeed || (release.since({3, 10, 3}) && !release.since({4}));
  if (is_embedded_ahead(model) || (tower.places_patches() && is_patched)) {
    media.dummy = square_picture(56, tower);
  }
  media.dummy_takes_tokens = false;
  return media;
}

}  // namespace memplan::swift
