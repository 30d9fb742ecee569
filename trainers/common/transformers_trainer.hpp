#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "model_specs/families/model.hpp"
#include "model_specs/job/media.hpp"
#include "model_specs/job/settings.hpp"
#include "model_specs/job/trainer.hpp"
#include "trainers/common/config_folder.hpp"
#include "trainers/common/keys.hpp"
#include "trainers/common/program.hpp"
#include "trainers/common/versions.hpp"

namespace memplan {

// What trainers share by building on transformers' Trainer: its keys, DeepSpeed, FSDP, accelerate and the Hub.
class TransformersTrainer : public Trainer {
 public:
  virtual const KeyTable& keys() const = 0;  // of the training config
  // Empty unless the first word is this trainer's program, or one of its scripts.
  virtual std::optional<Program> find_program(std::span<const std::string> words) const = 0;

  Sources read(const Request& request, const Document& config, const Document& overrides,
               const Host& host) const override;
  std::vector<Versions> other_versions(const Sources& sources) const override;
  bool uses_megatron(const Sources& /*sources*/) const override { return false; }
  Count fewest_ranks(const Sources& sources) const override;

  Sources apply(Sources sources, const Settings& settings) const override;
  Sources made_starter(Sources sources, TuningMethod method, const Host& host) const override;
  std::vector<Change> changes_between(const Sources& before, const Sources& after) const override;

  std::string key_of(Setting setting) const override;
  bool covers(const std::string& kept, const std::string& changed) const override;
  void check_kept(const std::string& kept, const Sources& sources) const override;

 protected:
  // Steps of `read`.
  std::vector<std::string> old_names_in(const Document& config, const Document& overrides) const;
  virtual const TrainerReleases& releases() const = 0;
  virtual bool launches_with_accelerate() const { return false; }
  virtual void read_own_documents(const Request& request, const ConfigFolder& folder, Sources& sources) const = 0;
  virtual std::optional<Document> find_deepspeed(const Fields& fields, const char* key, const ConfigFolder& folder,
                                                 Sources& sources) const;
  virtual Document find_accelerate(const std::string& name, const Host& host) const {
    return Document::read(host, name);
  }
  virtual PictureLimits picture_limits(const Sources& /*sources*/) const { return {}; }
  virtual UnseenData unseen_data(const Sources& sources) const = 0;

  // Steps of `apply`.
  virtual void set_recompute(Sources& sources, Recompute recompute) const = 0;
  virtual void set_reentry(Sources& sources, bool reenters) const;
  virtual void set_batch(Sources& sources, const Settings::Batch& batch) const;
  virtual void set_attention(Sources& sources, Attention attention) const = 0;
  virtual void concede(Sources& sources, Concession concession) const = 0;

  // The keys that only make the job faster or leaner, so that it trains the same without them.
  virtual std::vector<std::string> switches() const { return {"use_liger_kernel", "torch_empty_cache_steps"}; }

  // One name for each setting, however it is written.
  virtual std::string canonical(std::string key) const;
};

}  // namespace memplan
