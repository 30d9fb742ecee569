#pragma once

#include <string>
#include <vector>

#include "model_specs/families/blocks.hpp"

namespace memplan {

// The encoders that turn pictures and sound into tokens.

struct VisionSpec {
  // What comes before the blocks and after them. Each has a file in simulator/models/towers/.
  enum class Kind { qwen, glm, siglip, pixtral, gemma4, llama4, intern };

  struct Names {
    const char* tower = "visual";
    const char* blocks = "blocks";
    const char* first_norm = "norm1";
    const char* second_norm = "norm2";
    const char* attention = "attn";
    std::vector<const char*> projections = {"qkv", "proj"};  // or four, with the query, key and value apart
    const char* mlp = "mlp";
    const char* mlp_layers = "fc";  // followed by 1 and 2
    const char* merger_norm = "ln_q";
    const char* merger_layers = "";
  };

  Kind kind = Kind::qwen;
  Names names;
  NormKind norm = NormKind::layer;
  Activation activation = Activation::one_kernel;
  bool has_gated_mlp = false;
  bool has_biases = true;  // in its blocks
  bool has_patch_bias = false;
  bool scales_updates = false;       // by a learned weight for each channel
  bool clips_linears = false;        // It clamps the input and the output of each.
  bool has_input_hook = true;        // `enable_input_require_grads` finds its patch embedding.
  bool returns_last_hidden = false;  // The model then holds the tower's outputs to the end of its forward pass.
  Count depth = 0;
  Count width = 0;
  Count inner_width = 0;
  Count projector_width = 0;  // inside it, where the other widths do not give that
  Count heads = 0;
  Count channels = 0;
  Count patch = 0;       // side, in pixels
  Count frames = 1;      // in a patch
  Count merge = 0;       // side of a token, in patches
  Count positions = 0;   // learned embeddings
  Count window = 0;      // side, in patches
  Count fixed_side = 0;  // in patches, if every image is resized to it, or cut into tiles of that size
  Count most_tiles = 1;  // of one image, beside a thumbnail of the whole
  Count most_side = 0;   // in patches, if larger images are shrunk
  Count padded_to = 0;   // patches, which each picture is filled up to
  std::vector<Count> full_attention_blocks;
  std::vector<Count> deepstack_blocks;

  // Such a tower takes each picture as a row of its own. Others lay the patches of all pictures end to end.
  bool has_fixed_size() const { return fixed_side > 0; }
  // The decoder's positions then have a time, a height and a width.
  bool places_patches() const { return frames > 1; }
};

struct AudioSpec {
  enum class Kind { whisper, conformer };

  Kind kind = Kind::whisper;
  Count depth = 0;
  Count width = 0;
  Count inner_width = 0;
  Count heads = 0;
  Count mel_bins = 0;
  Count window = 0;  // positions that attend to each other
  Count most_positions = 0;
  Count kernel = 0;   // of the conformer's convolution
  Count outputs = 0;  // channels
  std::vector<Count> subsampling_channels;
};

// The weights of a part that is loaded with the model and never run in training, such as one that speaks.
struct IdleWeights {
  Count numel = 0;
  bool are_fp32 = false;
};

}  // namespace memplan
