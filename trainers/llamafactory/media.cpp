#include "trainers/llamafactory/media.hpp"

#include <algorithm>

namespace memplan::llamafactory {
namespace {

// Any other template is taken to know of images.
bool has_text_template(const Fields& train) {
  constexpr std::array kNames = {"default", "empty",         "alpaca", "chatml", "qwen",
                                 "qwen3",   "qwen3_nothink", "gemma",  "gemma2"};
  return std::ranges::count(kNames, train.text("template")) > 0;
}

}  // namespace

PictureLimits read_picture_limits(const Fields& train, const VisionSpec& tower) {
  constexpr Range kPixels{1, Count{1} << 32};
  // data/mm_plugin.py, InternVLPlugin._get_mm_inputs.
  const Count tiles = train.flag("crop_to_patches") ? 12 : 1;
  return {.least_image_pixels = train.count("image_min_pixels", Count{32} * 32, {0, kPixels.most}),
          .most_image_pixels = train.count("image_max_pixels", Count{768} * 768, kPixels),
          .most_frame_pixels = train.count("video_max_pixels", Count{256} * 256, kPixels),
          .most_frames = train.count("video_maxlen", 128),
          .most_tiles = tower.kind == VisionSpec::Kind::intern ? std::optional(tiles) : std::nullopt};
}

bool takes_pictures(const Sources& sources) {
  const Fields train(sources.train);
  return sources.model->vision && train.text("stage") != "pt" && !has_text_template(train);
}

// transformers' modeling_qwen3_vl.py, compute_3d_position_ids. Of Qwen's models, only Qwen2.5-VL does without them.
bool needs_token_types(const ModelSpec& model, const Stack& stack) {
  return model.vision && model.vision->places_patches() && !model.audio && model.family->type != "qwen2_5_vl" &&
         stack.is_at_least("transformers", {5, 4});
}

Media read_media(const Sources& sources, const Job& job) {
  const Fields train(sources.train);
  const ModelSpec& model = *sources.model;
  const MediaRequest request = model.audio && train.flag("use_audio_in_video")
                                   ? with_sound_of_video(sources.media, train.number("video_fps", 2, 0.001, 1000))
                                   : sources.media;
  if (!model.vision) {
    if (!request.asks_for_pictures()) return {};
    throw InputError("--image-size, --images, --video-frames, --audio-seconds: " + model.name + " takes only text");
  }
  const VisionSpec& tower = *model.vision;
  if (request.video_frames && tower.frames == 1) {
    throw InputError("--video-frames: video is not modelled for " + model.name);
  }
  if (!takes_pictures(sources)) {
    if (!request.asks_for_pictures()) return {};
    train.fail(job.is<Pretraining>() ? "stage" : "template",
               "takes only text, so the pictures asked for cannot be there");
  }
  Media media = media_of(request, read_picture_limits(train, tower), tower, sources.tokens.has_value());
  // data/collator.py, MultiModalDataCollatorForSeq2Seq.__call__, adds a white image to a batch that has none.
  if (job.is<Chat>()) return media;
  media.dummy = square_picture(64, tower);
  media.dummy_audio_tokens = 2;  // and a tenth of a second of silence
  return media;
}

}  // namespace memplan::llamafactory
