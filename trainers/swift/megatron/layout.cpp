#include "trainers/swift/megatron/layout.hpp"

#include <algorithm>
#include <cctype>

#include "model_specs/job/request.hpp"
#include "trainers/common/environment.hpp"
#include "trainers/swift/megatron/defaults.hpp"

namespace memplan::swift::megatron {
namespace {

constexpr const char* kListed = "pipeline_model_parallel_layout";

// Writes out `t*3` and `(tt|)*2`, as Megatron-Core's PipelineParallelLayerLayout.parse_str_to_list does.
std::string written_out(const Fields& train, std::string text) {
  constexpr std::size_t kLongest = 1 << 14;
  const auto fail = [&] {
    train.fail(kListed, "write E, t, m and L, with | between the chunks and *N to repeat, as in Et*3|(tt|)*2,L");
  };
  std::erase(text, ',');
  std::string result;
  std::string last;  // what a `*` repeats
  for (std::size_t at = 0; at < text.size() && result.size() < kLongest;) {
    if (text[at] == '*') {
      std::size_t times = 0;
      while (++at < text.size() && std::isdigit(static_cast<unsigned char>(text[at])) != 0 && times < kLongest) {
        times = 10 * times + static_cast<std::size_t>(text[at] - '0');
      }
      if (last.empty()) fail();
      result.resize(result.size() - last.size());
      for (; times > 0 && result.size() < kLongest; --times) result += last;
      last.clear();
      continue;
    }
    const std::size_t end = text[at] == '(' ? text.find(')', at) : at;
    if (end == std::string::npos) fail();
    last = end > at ? written_out(train, text.substr(at + 1, end - at - 1)) : text.substr(at, 1);
    result += last;
    at = end + 1;
  }
  if (result.size() >= kLongest || result.find_first_not_of("EtmL|") != std::string::npos) fail();
  return result;
}

std::vector<Count> listed_layers(const Fields& train) {
  const std::string text = written_out(train, train.text(kListed));
  if (text.find('m') < text.rfind('|') && text.find('|') != std::string::npos) {
    train.fail(kListed, "multi-token prediction before the last chunk is not modelled");
  }
  std::vector<Count> layers = {0};
  for (const char letter : text) {
    if (letter == '|') layers.push_back(0);
    if (letter == 't') ++layers.back();
  }
  return layers;
}

// MegatronArguments._init_vpp_size, or before ms-swift 4 Megatron-LM's training/arguments.py, validate_args.
void read_chunks(const Fields& train, const ModelSpec& model, ParallelLayout& layout) {
  constexpr const char* kOfChunk = "num_layers_per_virtual_pipeline_stage";
  if (train.has(kListed)) {
    layout.listed_layers = listed_layers(train);
    layout.chunks = std::ssize(layout.listed_layers) / layout.pipeline;
    if (layout.layers_by_chunk(model.depth()).empty()) {
      train.fail(kListed, "it must have each of the model's layers, and as many chunks for each stage");
    }
  } else if (train.has(kOfChunk)) {
    const Count slots =
        model.depth() + (layout.embedding_counts_as_layer ? 1 : 0) + (layout.loss_counts_as_layer ? 1 : 0);
    const Count round = layout.pipeline * train.count(kOfChunk, 1, {1, slots});
    if (slots % round != 0) train.fail(kOfChunk, "does not divide the layers of a stage");
    layout.chunks = slots / round;
  }
  constexpr const char* kGroup = "microbatch_group_size_per_vp_stage";
  if (layout.chunks > 1 && train.count(kGroup, layout.pipeline) != layout.pipeline) {
    train.fail(kGroup, "only the number of stages is modelled");
  }
}

}  // namespace

ParallelLayout read_layout(const MegatronKeys& keys, const Sources& sources) {
  const Fields train(sources.train);
  const Defaults defaults(sources.stack);
  ParallelLayout layout = read_megatron_layout(keys, defaults.cuts_experts());
  layout.shares_kv_heads = defaults.has_own_loop();  // which needs a Megatron-Core that allows it
  layout.cuts_linear_attention =
      defaults.cuts_linear_attention()
          ? is_enabled(sources.environment, kOwnLinearAttention, "1")
          : defaults.has_own_loop() && is_enabled(sources.environment, kOwnLinearAttentionOf40);
  layout.first_stage_layers = keys.layers("decoder_first_pipeline_num_layers");
  layout.last_stage_layers = keys.layers("decoder_last_pipeline_num_layers");
  if (layout.pipeline == 1 && (layout.first_stage_layers || layout.last_stage_layers)) {
    train.fail("pipeline_model_parallel_size", "must be above 1 where a stage's layers are named");
  }
  // model/utils.py, get_mcore_model_config.
  if (!sources.model->experts() && defaults.has_own_loop()) layout.experts = layout.expert_tensor = 1;
  read_chunks(train, *sources.model, layout);
  return layout;
}

Count ranks_per_model(const Fields& train) {
  const auto size = [&](const char* key) { return train.count(key, 1, {1, kMostRanks}); };
  return size("tensor_model_parallel_size") * size("pipeline_model_parallel_size") * size("context_parallel_size");
}

}  // namespace memplan::swift::megatron
