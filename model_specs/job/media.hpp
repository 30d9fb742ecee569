#pragma once

#include <algorithm>
#include <optional>

#include "model_specs/families/model.hpp"
#include "model_specs/families/towers.hpp"

namespace memplan {

struct MediaRequest {
  std::optional<Count> image_side;  // in pixels
  std::optional<Count> images;
  std::optional<Count> video_frames;
  std::optional<Count> audio_seconds;

  bool asks_for_pictures() const { return image_side || images.value_or(0) > 0 || video_frames || audio_seconds; }
  bool describes_pictures() const { return image_side || images || video_frames || audio_seconds; }
};

// Square pictures of one size, as the tower sees them. A video's frames come in twos, each of which is a picture.
struct Pictures {
  Count count = 0;
  Count side = 0;   // in patches
  Count spare = 0;  // patches that they lack, where a dataset's are smaller or not square

  auto operator<=>(const Pictures&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
  Count patches() const { return count * side * side - spare; }
  Count tokens(const VisionSpec& tower) const { return patches() / (tower.merge * tower.merge); }
};

// Pictures of any sizes.
struct Patches {
  Count total = 0;
  Count of_largest = 0;

  auto operator<=>(const Patches&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
  void operator+=(const Patches& more) { *this = {total + more.total, std::max(of_largest, more.of_largest)}; }
  void cover(const Patches& other) { *this = {std::max(total, other.total), std::max(of_largest, other.of_largest)}; }
  Pictures as_pictures() const;
};

// The trainer resizes a picture to within these, before the model's processor sees it.
struct PictureLimits {
  Count least_image_pixels = 0;
  Count most_image_pixels = 0;
  Count most_frame_pixels = 0;
  Count most_frames = 0;
  std::optional<Count> most_tiles;  // of one image, where the trainer sets that for the processor
};

// How the trainer, and then the model's processor, resize a dataset's pictures.
class PictureSizer {
 public:
  PictureSizer(const PictureLimits& limits, const ModelSpec& model) : limits_(limits), model_(model) {}

  Patches image(Count width, Count height) const;
  Patches video(Count width, Count height, Count frames) const;
  Count tokens_of(const Patches& patches) const;

 private:
  const VisionSpec& tower() const;

  PictureLimits limits_;
  const ModelSpec& model_;
};

// What each sample holds, as far as its length allows.
struct Media {
  Pictures images;
  Pictures frames;
  Pictures dummy;              // that the collator adds to a batch that has no picture, if it adds one
  bool is_of_dataset = false;  // the most that a sample has, and so cut to any length and not in whole pictures
  bool fills_sample = false;   // with as many images as it has room for
  bool dummy_takes_tokens = true;
  Count audio_tokens = 0;
  Count dummy_audio_tokens = 0;  // that the collator adds to a batch without sound
};

// Unless the request says otherwise, a sample of a given length is text, and the worst one is full of images.
Media media_of(const MediaRequest& request, const PictureLimits& limits, const VisionSpec& tower,
               bool has_given_length);

// Where the trainer also feeds the model each video's sound, that lasts as long as the frames do.
MediaRequest with_sound_of_video(MediaRequest request, double frames_per_second);

// One square picture with a side of so many pixels.
Pictures square_picture(Count side, const VisionSpec& tower);

}  // namespace memplan
