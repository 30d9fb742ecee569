#include "trainers/swift/defaults.hpp"

#include <nlohmann/json.hpp>

#include "model_specs/job/job.hpp"
#include "trainers/common/training_arguments.hpp"
#include "trainers/swift/keys.hpp"
#include "trainers/swift/releases.hpp"

namespace memplan::swift {
namespace {

constexpr Count kUsualGlobalBatch = 16;

// arguments/sft_args.py, _init_eval_strategy: it evaluates whenever it saves, if there is data for that.
void settle_evaluation(const Fields& given, const Release& release, Document& train) {
  const double usual_share = release.splits_by_default() ? 0.01 : 0;
  const bool splits = given.number("split_dataset_ratio", usual_share, 0, 1) > 0 && !given.flag("streaming");
  const bool has_data = splits || given.is_active("val_dataset") || given.is_active("cached_val_dataset");
  const std::string strategy = given.text("eval_strategy", given.text("save_strategy", "steps"));
  train.set("eval_strategy", has_data ? strategy : "no");
  if (!given.has("eval_steps")) train.set("eval_steps", given.number("save_steps", 500, 0, 1e9));
  train.erase("do_eval");
  if (!has_data) train.erase("eval_on_start");
}

// arguments/base_args/model_args.py, _init_mixed_precision: each of the two follows the weights unless it is set.
void settle_precision(const Fields& given, const Sources& sources, Document& train) {
  const bool is_bf16 = loaded_dtype(sources) == DType::bf16;
  const bool bf16 = given.flag("bf16", is_bf16);
  const bool fp16 = given.flag("fp16", !is_bf16);
  if (is_bf16 && !sources.hardware.device.has_bf16) {
    given.fail("torch_dtype", sources.hardware.device.name + " has no bfloat16; set it to float16");
  }
  if (bf16 && fp16 && !(given.has("bf16") && given.has("fp16"))) {
    given.fail(is_bf16 ? "fp16" : "bf16",
               std::string("the weights' dtype turns the other precision on as well, which transformers refuses; set "
                           "torch_dtype: ") +
                   (is_bf16 ? "float16" : "bfloat16"));
  }
  train.set("bf16", bf16);
  train.set("fp16", fp16);
}

// PEFT builds a saved adapter from its own config, whatever the job's says.
void take_saved_adapter(const Document& adapter, Document& train) {
  const Fields saved(adapter);
  saved.choice("peft_type", {"LORA"});
  if (saved.has("target_modules") && !saved.is_list("target_modules")) {
    saved.fail("target_modules", "a pattern in a saved adapter is not modelled");
  }
  train.set("lora_rank", saved.count("r", 8, {1, kLargestRank}));
  for (const char* key : {"lora_dropout", "target_modules", "modules_to_save", "use_dora"}) {
    train.set(key, adapter.root().value(key, Json()));
  }
}

}  // namespace

DType loaded_dtype(const Sources& sources) {
  const Fields train(sources.train);
  if (!train.has("torch_dtype")) return sources.model->dtype;
  return choose<DType>(train, "torch_dtype",
                       {{"bfloat16", DType::bf16}, {"float16", DType::fp16}, {"float32", DType::fp32}});
}

Count default_accumulation(const Sources& sources) {
  if (!Release(sources.stack).accumulates_by_default()) return 1;
  const Count batch = Fields(sources.train).count("per_device_train_batch_size", 1, {1, kLargestBatch});
  return ceil_div(kUsualGlobalBatch, batch * sources.hardware.ranks);
}

Sources with_defaults(Sources sources) {
  const Document written = sources.train;
  const Fields given(written);
  Document train = written;
  const auto fill_in = [&](const char* key, const Json& value) {
    if (!given.has(key)) train.set(key, value);
  };
  // trainers/arguments.py, TrainArgumentsMixin.
  fill_in("per_device_train_batch_size", 1);
  fill_in("per_device_eval_batch_size", 1);
  fill_in("gradient_accumulation_steps", default_accumulation(sources));
  fill_in("weight_decay", 0.1);
  fill_in("data_seed", Release(sources.stack).since({3, 5}) ? 42 : given.count("seed", 42, {.least = 0}));
  settle_evaluation(given, Release(sources.stack), train);
  settle_precision(given, sources, train);
  if (sources.others.contains(kAdapter)) take_saved_adapter(sources.others.at(kAdapter), train);
  add_own_variables(written, sources.environment);
  sources.train = train;
  return sources;
}

}  // namespace memplan::swift
