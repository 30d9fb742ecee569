#pragma once

#include <optional>
#include <vector>

#include "model_specs/job/scenario.hpp"
#include "simulator/models/causal_lm.hpp"
#include "simulator/models/value_head.hpp"
#include "simulator/tensors/holding.hpp"

namespace memplan {

using Parameters = std::vector<Parameter*>;

Count numel_of(const Parameters& parameters);
Bytes bytes_of(const Parameters& parameters);

// The model with the job's quantization, adapters, frozen parts and checkpointing. An engine gives its parameters their
// data.
class TunedModel {
 public:
  explicit TunedModel(const Scenario& scenario);  // as one rank has it, but for Megatron
  TunedModel(const Scenario& scenario, const ModelSpec& spec, const Job& job);

  ModelOutput operator()(const Batch& batch) const;

  // For all but ZeRO-3: the weights, then the adapters, and then fp32 for whatever trains, if the recipe widens that.
  // An engine may then cast all of them to one dtype.
  void load(std::optional<DType> engine_dtype = std::nullopt) const;
  static void end_loading();
  void load_on_host() const;  // the same dtypes, and on the device only the scales of quantized weights
  void load_buffers() const;
  void load_adapters() const;    // and whatever else the checkpoint lacks
  void cast(DType dtype) const;  // `module.to(dtype)`
  void cast_trainable(DType dtype) const;
  void checkpoint_without_reentry();

  const CausalLm& module() const { return model_; }
  const Recipe& recipe() const { return job_.recipe; }
  std::optional<DType> half_precision() const { return job_.half_precision; }
  const Parameters& base() const { return base_; }
  const Parameters& all() const { return all_; }
  const Parameters& trainable() const { return trainable_; }
  const Parameters& saved() const { return has_adapters() ? trainable_ : all_; }
  ParameterCounts counts() const { return {total_parameters_, numel_of(trainable_)}; }  // before any are packed
  bool has_adapters() const { return peft_model_.has_value(); }
  bool has_value_head() const { return value_head_ != nullptr; }
  std::vector<Parameters> optimizer_groups() const;  // none is empty

 private:
  void quantize();
  void apply_casts(const std::vector<Cast>& casts, bool has_adapters) const;
  DType dtype_when_added(const Parameter& parameter) const;
  void load_on_device() const;
  void move_from_host(std::optional<DType> engine_dtype) const;
  Bytes warm_up_bytes() const;
  void merge_adapter(const Lora& lora) const;
  ModelOutput run_language_model(const Batch& batch, Collected& collected) const;

  const Job& job_;
  Count ranks_;
  ModelSpec spec_;
  CausalLm model_;
  std::optional<Module> peft_model_;
  ValueHead* value_head_ = nullptr;
  Parameters base_;
  Count total_parameters_;
  Bytes uncut_bytes_ = 0;  // as it is loaded, before AutoTP cuts it
  Parameters all_;
  Parameters trainable_;
  std::vector<const QuantizedWeight*> quantized_;  // in the order of their parameters
  mutable std::vector<Tensor> scales_;             // of those, once loaded
  mutable std::vector<Tensor> idle_;
  Holding holding_{[this](References& references) {
    references.add(Holder::parameters, scales_);
    references.add(Holder::parameters, idle_);
    for (const Parameter& buffer : model_.buffers) references.add(Holder::parameters, buffer.tensor);
  }};
};

// Allocates a tensor in the parameter's name.
Tensor buffer_for(const Parameter& parameter, const char* op, Role role, Count numel, DType dtype,
                  Place place = Place::device);

// The same for one that the copies of a bundle make in turn.
Tensor temporary_for(const Parameter& parameter, const char* op, Role role, Count numel, DType dtype);

}  // namespace memplan
