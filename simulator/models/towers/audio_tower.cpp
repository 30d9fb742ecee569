#include "simulator/models/towers/audio_tower.hpp"

#include <algorithm>

#include "simulator/operators/elementwise.hpp"
#include "simulator/operators/matmul.hpp"
#include "simulator/operators/views.hpp"
#include "simulator/tensors/autograd.hpp"

namespace memplan {
namespace {

// modeling_qwen2_5_omni.py, Qwen2_5OmniAudioEncoderLayer.
class WhisperBlock final : public TowerBlock {
 public:
  WhisperBlock(Module& parent, const std::string& name, const ModelSpec& model, Attention kind)
      : TowerBlock(parent, name),
        spec_(model.audio.value()),
        kind_(kind),
        dtype_(model.dtype),
        attention_(*this, "self_attn"),
        key_(attention_, "k_proj", spec_.width, spec_.width),
        value_(attention_, "v_proj", spec_.width, spec_.width, true),
        query_(attention_, "q_proj", spec_.width, spec_.width, true),
        output_(attention_, "out_proj", spec_.width, spec_.width, true),
        first_norm_(*this, "self_attn_layer_norm", spec_.width, NormKind::layer),
        first_(*this, "fc1", spec_.width, spec_.inner_width, true),
        second_(*this, "fc2", spec_.inner_width, spec_.width, true),
        second_norm_(*this, "final_layer_norm", spec_.width, NormKind::layer) {}

 private:
  Tensor forward(const Tensor& hidden, const TowerInputs& inputs) const override {
    return call_once(hidden, [&](const Tensor& input) {
      Tensor x = first_norm_(input);
      x = attention_.call({}, [&](const Tensor&) {
        const auto as_heads = [&](const Linear& layer) { return as_tower_heads(layer(x), spec_.heads, inputs); };
        const Heads heads{as_heads(query_), as_heads(key_), as_heads(value_)};
        return output_(reshape(attend_in_tower(heads, inputs, kind_, dtype_), x.shape()));
      });
      const Tensor residual = x = add({input, x});
      x = second_norm_(x);
      x = first_(x);
      x = gelu(x);
      x = second_(x);
      return add({residual, x});
    });
  }

  const AudioSpec& spec_;
  Attention kind_;
  DType dtype_;
  Module attention_;
  Linear key_;
  Linear value_;
  Linear query_;
  Linear output_;
  Norm first_norm_;
  Linear first_;
  Linear second_;
  Norm second_norm_;
};

// The same file, Qwen2_5OmniAudioEncoder.
class WhisperTower final : public AudioTower {
 public:
  WhisperTower(Module& parent, const ModelSpec& model, Attention kind)
      : AudioTower(parent, "audio_tower"), spec_(model.audio.value()) {
    first_ = make<Convolution>("conv1", Shape{spec_.width, spec_.mel_bins, 3}, true);
    second_ = make<Convolution>("conv2", Shape{spec_.width, spec_.width, 3}, true);
    make<Embedding>("audio_bos_eos_token", 2, spec_.outputs);
    for (Count i = 0; i < spec_.depth; ++i) {
      blocks_.push_back(make<WhisperBlock>("layers." + std::to_string(i), model, kind));
    }
    norm_ = make<Norm>("ln_post", spec_.width, NormKind::layer);
    projection_ = make<Linear>("proj", spec_.width, spec_.outputs, true);
  }

  Tensor operator()(const Tensor& features) const override {
    return call(features, [&](const Tensor& input) {
      const Count positions = input.size(0);
      const Tensor padded = to(clone(input), first_->weight().dtype());
      Tensor embedded = linear_map("mul", gelu((*first_)(padded, {2 * positions, spec_.width})));
      embedded = add_scalar(gelu((*second_)(embedded, {positions, spec_.width})));
      Tensor hidden = clone(embedded);
      for (const TowerBlock* block : blocks_) hidden = (*block)(hidden, {.segment = std::min(spec_.window, positions)});
      hidden = gather_rows(hidden, empty("arange", Shape{positions / 2}, DType::int64));
      return (*projection_)((*norm_)(hidden));
    });
  }

 private:
  const AudioSpec& spec_;
  Convolution* first_ = nullptr;
  Convolution* second_ = nullptr;
  std::vector<const TowerBlock*> blocks_;
  Norm* norm_ = nullptr;
  Linear* projection_ = nullptr;
};

// modeling_gemma4.py, Gemma4AudioModel. Only its weights are modelled, and their gradients. That is all that matters
// for the tenth of a second that a collator adds to a batch without sound.
class ConformerTower final : public AudioTower {
 public:
  ConformerTower(Module& parent, const ModelSpec& model) : AudioTower(parent, "audio_tower") {
    const AudioSpec& spec = model.audio.value();
    const auto [first, second] = std::pair(spec.subsampling_channels.front(), spec.subsampling_channels.back());
    auto* stem = make<Module>("subsample_conv_projection");
    stem->add_parameter("convolutions", {(9 + 1) * first + (9 * first + 1) * second});  // each with a norm
    stem->make<Linear>("input_proj_linear", first / 4 * second, spec.width);
    for (Count i = 0; i < spec.depth; ++i) add_layer(*make<Module>("layers." + std::to_string(i)), spec);
    make<Linear>("output_proj", spec.width, spec.outputs, true);
    projection_ = parent.make<Linear>("embed_audio.embedding_projection", spec.outputs, model.hidden_size);
  }

  Tensor operator()(const Tensor& features) const override {
    Tensor tokens = empty("conformer", {features.size(0) / 2, projection_->in_features()}, dtype_of_norms());
    for (const Module* module : modules()) {
      if (module->own_parameters().empty()) continue;
      tokens = module->call(tokens, [&](const Tensor& input) {
        Tensor output = input.detach();
        const std::vector<Parameter*>& own = module->own_parameters();
        on_backward(output, {input, own.front()->tensor, saved_if(own.size() > 1, own.back()->tensor)}, {},
                    [](const Node& node, const Tensor&) { return like_inputs("conformer", node); });
        return output;
      });
    }
    return (*projection_)(tokens);
  }

 private:
  static void add_layer(Module& layer, const AudioSpec& spec) {
    constexpr Count kNorms = 9;
    const Count width = spec.width;
    layer.add_parameter("norms", {kNorms * width + width / spec.heads});
    layer.make<Module>("lconv1d.depthwise_conv1d")->add_parameter("weight", {width, 1, spec.kernel});
    for (const std::string half : {"feed_forward1", "feed_forward2"}) {
      layer.make<Linear>(half + ".ffw_layer_1.linear", width, spec.inner_width);
      layer.make<Linear>(half + ".ffw_layer_2.linear", spec.inner_width, width);
    }
    for (const char* name : {"self_attn.q_proj.linear", "self_attn.k_proj.linear", "self_attn.v_proj.linear",
                             "self_attn.post.linear", "self_attn.relative_k_proj", "lconv1d.linear_end.linear"}) {
      layer.make<Linear>(name, width, width);
    }
    layer.make<Linear>("lconv1d.linear_start.linear", width, 2 * width);
  }

  DType dtype_of_norms() const { return children().front()->own_parameters().front()->tensor.dtype(); }

  Linear* projection_ = nullptr;
};

}  // namespace

AudioTower* add_audio_tower(Module& parent, const ModelSpec& model, Attention kind) {
  if (model.audio.value().kind == AudioSpec::Kind::conformer) return parent.make<ConformerTower>(model);
  return parent.make<WhisperTower>(model, kind);
}

}  // namespace memplan
