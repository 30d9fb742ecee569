#pragma once

#include <string>
#include <vector>

#include "trainers/common/transformers_trainer.hpp"

namespace memplan::swift {

// What the programs `swift` and `megatron` share: their package, and how they read a config, a model and its data.
class BaseTrainer : public TransformersTrainer {
 public:
  std::string id() const override { return "swift"; }
  std::string package() const override;
  Sources read(const Request& request, const Document& config, const Document& overrides,
               const Host& host) const override;
  std::string advice(Advice topic) const override;
  std::vector<std::string> keys_to_add(const Sources& sources) const override;

 protected:
  const TrainerReleases& releases() const override;
  PictureLimits picture_limits(const Sources& sources) const override;
  UnseenData unseen_data(const Sources& sources) const override;

 private:
  // The command that runs the config. `given` is empty unless a pasted command names one.
  virtual std::string command_for(const Document& train, const std::string& given) const = 0;
};

}  // namespace memplan::swift
