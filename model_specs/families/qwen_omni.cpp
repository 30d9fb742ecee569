#include <algorithm>

#include "model_specs/families/qwen2.hpp"
#include "model_specs/families/read_blocks.hpp"
#include "model_specs/families/registry.hpp"
#include "support/fields.hpp"

namespace memplan {
namespace {

// transformers/models/qwen2_5_omni. What trains is its thinker: Qwen2.5-VL with an audio tower. The parts that speak
// are loaded with it.

constexpr Count with_bias(Count inputs, Count outputs) { return (inputs + 1) * outputs; }

VisionSpec read_tower(const Fields& top) {
  VisionSpec tower = qwen2_5_tower(top);
  tower.names.projections = {"q", "k", "v", "proj"};
  return tower;
}

// Qwen2_5OmniTalkerForConditionalGeneration is a Qwen2 decoder over speech codes.
Count count_talker(const Fields& config) {
  const Count width = config.required_count("hidden_size", kWidth);
  const Count codes = config.required_count("vocab_size", kVocabulary);
  const Count embedding = config.required_count("embedding_size", kWidth);
  const AttentionSpec attention = read_attention(config);
  const Count layer = with_bias(width, (attention.heads + 2 * attention.kv_heads) * attention.head_dim) +
                      width * (attention.heads * attention.head_dim + 3 * read_mlp(config).width + 2);
  return codes * (embedding + width) + with_bias(embedding, width) + width +
         config.required_count("num_hidden_layers", kLayers) * layer;
}

// Qwen2_5OmniToken2WavDiTModel. Its speaker encoder, ECAPA_TimeDelayNet, has the sizes of the config class.
Count count_diffusion(const Fields& config) {
  const Count width = config.count("hidden_size", 1024, kWidth);
  const Count block = with_bias(width, 12 * width) + with_bias(2 * width, width);
  const Count speaker_block = 2 * with_bias(256, 256) + with_bias(384, 128) + with_bias(256, 64) + with_bias(64, 256);
  const Count speaker = with_bias(400, 256) + 3 * speaker_block + with_bias(768, 768) + with_bias(2304, 64) +
                        with_bias(64, 768) + with_bias(1536, 128);
  const Count codes = (config.count("num_embeds", 8193, kVocabulary) + 1) * config.count("emb_dim", 512, kWidth);
  return config.count("num_hidden_layers", 22, kLayers) * block + speaker + codes + with_bias(256, width) +
         with_bias(912, width) + with_bias(width, 3 * width + 80);
}

// Qwen2_5OmniToken2WavBigVGANModel halves its channels at each stage.
Count count_vocoder(const Fields& config) {
  constexpr Count kEndKernel = 7;
  Count channels = config.count("upsample_initial_channel", 1536, kWidth);
  Count total = with_bias(config.count("mel_dim", 80, kWidth) * kEndKernel, channels);
  for (const Count kernel : read_block_indices(config, "upsample_kernel_sizes", "11,7,4,4,4,4")) {
    total += with_bias(channels * kernel, channels / 2);
    channels /= 2;
    for (const Count inner : read_block_indices(config, "resblock_kernel_sizes", "3,7,11")) {
      total += 6 * (with_bias(channels * inner, channels) + 2 * channels);
    }
  }
  return total + (2 + kEndKernel) * channels;
}

void read_audio(const Fields& thinker, ModelSpec& model) {
  const Fields config = thinker.section("audio_config");
  model.audio = {.depth = config.count("encoder_layers", 32, kLayers),
                 .width = config.count("d_model", 1280, kWidth),
                 .inner_width = config.count("encoder_ffn_dim", 5120, kWidth),
                 .heads = config.count("encoder_attention_heads", 20, kHeads),
                 .mel_bins = config.count("num_mel_bins", 128, kWidth),
                 .window = config.count("n_window", 100, kPositions),
                 .most_positions = config.count("max_source_positions", 1500, kPositions),
                 .outputs = model.hidden_size};
  if (model.audio->width % model.audio->heads != 0) config.fail("encoder_attention_heads", "must divide d_model");
  model.names.composite = "";
  model.names.decoder = "model";
}

void read_audio_and_speech(const Fields& top, ModelSpec& model) {
  read_audio(top.section("thinker_config"), model);
  if (!top.flag("enable_audio_output", true)) return;
  const Fields speech = top.section("token2wav_config");
  model.idle_weights = {
      {count_talker(top.section("talker_config"))},
      {count_diffusion(speech.section("dit_config")) + count_vocoder(speech.section("bigvgan_config")), true}};
}

}  // namespace

std::vector<Family> qwen_omni_families() {
  const Family thinker{.type = "qwen2_5_omni_thinker",
                       .first_release = {4, 52},
                       .read = qwen2_vl,
                       .read_tower = read_tower,
                       .versions = {.calls_attention_functions_since = {4, 53},
                                    .flash_takes_grouped_heads_since = {4, 53},
                                    .layers_checkpoint_themselves_since = {4, 53},
                                    .keeps_last_logits_since = kNever},
                       .read_rest = read_audio};
  Family whole = thinker;
  whole.type = "qwen2_5_omni";
  whole.read_rest = read_audio_and_speech;
  whole.root_key = "thinker_config";
  return {thinker, whole};
}

}  // namespace memplan
