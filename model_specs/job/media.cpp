#include "model_specs/job/media.hpp"

#include <algorithm>
#include <cmath>

#include "support/errors.hpp"

namespace memplan {
namespace {

constexpr Count kAudioTokensPerSecond = 25;
constexpr Count kLargestSide = 4096;  // Qwen's processors shrink what is larger

// The processor rounds to whole tokens.
Count in_patches(Count pixels, const VisionSpec& tower) {
  if (tower.fixed_side > 0) return tower.fixed_side;
  const double tokens =
      static_cast<double>(std::min(pixels, kLargestSide)) / static_cast<double>(tower.patch * tower.merge);
  const Count side = std::max<Count>(1, std::lrint(tokens)) * tower.merge;
  return tower.most_side > 0 ? std::min(side, round_down(tower.most_side, tower.merge)) : side;
}

// At most, with the thumbnail. How the processor lays tiles over a picture that is not square depends on its shape, and
// may take all that it has (image_processing_got_ocr2.py, get_optimal_tiled_canvas).
Count tiles_of(Count width, Count height, const PictureLimits& limits, const VisionSpec& tower) {
  const Count most = limits.most_tiles.value_or(tower.most_tiles);
  if (most == 1) return 1;
  const Count across = ceil_div(width, tower.fixed_side * tower.patch);
  const Count tiles = width == height ? std::min(across * across, most) : most;
  return tiles > 1 ? tiles + 1 : 1;
}

Count side_of(Count pixels) { return static_cast<Count>(std::sqrt(static_cast<double>(pixels))); }

Count patches_in(Count width, Count height, Count least, Count most, const VisionSpec& tower) {
  if (tower.fixed_side > 0) return tower.fixed_side * tower.fixed_side;
  const Count pixels = std::min({std::max(width * height, least), most, kLargestSide * kLargestSide});
  const double scale = std::sqrt(static_cast<double>(pixels) / static_cast<double>(width * height));
  const auto along = [&](Count side) {
    const double tokens =
        std::floor(static_cast<double>(side) * scale) / static_cast<double>(tower.patch * tower.merge);
    return std::max<Count>(1, std::lrint(tokens)) * tower.merge;
  };
  return along(width) * along(height);
}

}  // namespace

Pictures Patches::as_pictures() const {
  if (total == 0) return {};
  const Count side = side_of(of_largest - 1) + 1;
  const Count count = ceil_div(total, side * side);
  return {count, side, count * side * side - total};
}

const VisionSpec& PictureSizer::tower() const {
  if (!model_.vision) throw InputError("it has pictures, and " + model_.name + " takes only text");
  return *model_.vision;
}

Patches PictureSizer::image(Count width, Count height) const {
  const Count patches = patches_in(width, height, limits_.least_image_pixels, limits_.most_image_pixels, tower());
  return {patches * tiles_of(width, height, limits_, tower()), patches};
}

Patches PictureSizer::video(Count width, Count height, Count frames) const {
  if (tower().frames == 1) throw InputError("it has a video, which is not modelled for " + model_.name);
  const Count each = patches_in(width, height, 0, limits_.most_frame_pixels, tower());
  return {each * ceil_div(frames, tower().frames), each};
}

Count PictureSizer::tokens_of(const Patches& patches) const {
  return patches.total == 0 ? 0 : patches.as_pictures().tokens(tower());
}

Media media_of(const MediaRequest& request, const PictureLimits& limits, const VisionSpec& tower,
               bool has_given_length) {
  const Count most = side_of(limits.most_image_pixels);
  const Count side = std::max(side_of(limits.least_image_pixels), std::min(most, request.image_side.value_or(most)));
  const Count frames = std::min(request.video_frames.value_or(0), limits.most_frames);
  return {.images = {request.images.value_or(request.image_side ? 1 : 0) * tiles_of(side, side, limits, tower),
                     in_patches(side, tower)},
          .frames = {ceil_div(frames, tower.frames), in_patches(side_of(limits.most_frame_pixels), tower)},
          .fills_sample = !request.describes_pictures() && !has_given_length,
          .audio_tokens = kAudioTokensPerSecond * request.audio_seconds.value_or(0)};
}

MediaRequest with_sound_of_video(MediaRequest request, double frames_per_second) {
  if (request.video_frames && !request.audio_seconds) {
    request.audio_seconds = std::lrint(std::ceil(static_cast<double>(*request.video_frames) / frames_per_second));
  }
  return request;
}

Pictures square_picture(Count side, const VisionSpec& tower) { return {1, in_patches(side, tower)}; }

}  // namespace memplan
