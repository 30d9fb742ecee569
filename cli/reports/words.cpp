#include "cli/reports/words.hpp"

#include <algorithm>
#include <cmath>

#include "model_specs/hardware/speed_constants.hpp"

namespace memplan {

std::string printable(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char letter) { return letter < ' ' || letter == '\x7f'; }, ' ');
  return text;
}

std::string gib(Bytes bytes) { return fmt::format("{:.1f} GiB", in_gib(bytes)); }

std::string grouped(Count number) {
  return number < 1000 ? std::to_string(number) : fmt::format("{},{:03}", grouped(number / 1000), number % 1000);
}

std::string roughly(double number) {
  const std::string digits = fmt::format("{:.3g}", number);
  return number < 999 || number > 1e15 ? digits : grouped(std::llround(std::stod(digits)));
}

std::string in_units(Bytes bytes) {
  if (bytes >= kGiB) return fmt::format("{:.2f} GiB", in_gib(bytes));
  return bytes >= kMiB ? fmt::format("{:.1f} MiB", in_gib(bytes) * 1024) : fmt::format("{} bytes", grouped(bytes));
}

const char* in_words(Phase phase) {
  constexpr std::array<const char*, kPhaseCount> kWords = {
      "set-up", "the forward pass", "the backward pass", "the optimizer step", "evaluation", "saving"};
  return kWords[static_cast<std::size_t>(phase)];
}

const char* in_words(Role role) {
  constexpr std::array<const char*, kRoleCount> kWords = {"weights",     "gathered weights", "gradients",
                                                          "optimizer",   "communication",    "checkpoints",
                                                          "activations", "logits and loss",  "kernel workspaces"};
  return kWords[static_cast<std::size_t>(role)];
}

std::string percent(double share) { return fmt::format("{:.3g}%", 100 * share); }

std::string as_speed(double ratio) {
  if (std::abs(ratio - 1) < 0.005) return "as fast";
  if (ratio >= 2) return fmt::format("{:.1f} times as fast", ratio);
  return fmt::format("{:.0f}% {}", 100 * std::abs(ratio - 1), ratio > 1 ? "faster" : "slower");
}

std::string duration(double seconds) {
  constexpr double kMinute = 60;
  constexpr double kHour = 3600;
  if (seconds < 2 * kMinute) return roughly(seconds) + " s";
  return seconds < 2 * kHour ? roughly(seconds / kMinute) + " min" : roughly(seconds / kHour) + " h";
}

std::string devices_in_words(Count count, const std::string& name) {
  return fmt::format("{} × {}", grouped(count), name);
}

const char* in_words(TuningMethod method) {
  return method == TuningMethod::full ? "full tuning" : method == TuningMethod::lora ? "LoRA" : "QLoRA";
}

std::string speed_caveat() {
  return fmt::format("Speeds are estimates. On nine published runs in ten, they are off by at most {:.0f}%.",
                     100 * speed_fit().error_p90);
}

std::string back_end_in_words(const Job& job) {
  if (const Megatron* megatron = job.megatron()) {
    const ParallelLayout& layout = megatron->layout;
    std::string sizes;
    for (const auto& [name, size] : {std::pair("tensor", layout.tensor),
                                     {"pipeline", layout.pipeline},
                                     {"chunks", layout.chunks},
                                     {"context", layout.context},
                                     {"expert", layout.experts}}) {
      if (size > 1) sizes += fmt::format(", {} {}", name, size);
    }
    return "Megatron" + sizes;
  }
  std::string text = job.deepspeed() ? fmt::format("ZeRO-{}", job.deepspeed()->stage) : "no DeepSpeed";
  if (job.ranks_per_model() > 1) text += fmt::format(" and AutoTP {}", job.ranks_per_model());
  if (const Fsdp* fsdp = job.fsdp()) {
    text = fmt::format("FSDP {}{}{}", fsdp->version, fsdp->reshards_after_forward ? "" : " without resharding",
                       fsdp->offloads ? ", offloaded" : "");
  }
  if (const DeepSpeed* zero = job.deepspeed(); zero && (zero->optimizer_offload || zero->parameter_offload)) {
    const Offload& offload = zero->optimizer_offload ? zero->optimizer_offload : zero->parameter_offload;
    text += fmt::format(" with {} {}",
                        !zero->parameter_offload  ? "the optimizer"
                        : zero->optimizer_offload ? "optimizer and parameters"
                                                  : "the parameters",
                        offload.to_nvme()     ? "on NVMe"
                        : offload.pins_memory ? "offloaded"
                                              : "offloaded to unpinned RAM");
  }
  if (job.sequence.ranks() > 1) text += fmt::format(", sequences split over {} devices", job.sequence.ranks());
  return text;
}

namespace {

const char* checkpointing_in_words(const Job& job) {
  if (job.checkpoints) return job.checkpointing == Checkpointing::offloaded ? "offloaded" : "on";
  return job.fsdp() && job.fsdp()->checkpoints != Fsdp::Checkpoints::none ? "by FSDP" : "off";
}

}  // namespace

std::string in_short(const Job& job) {
  const std::string text = back_end_in_words(job);
  if (job.megatron()) {
    return text + fmt::format(", micro-batch {}, recomputation {}", job.batch, job.checkpoints ? "on" : "off");
  }
  return text + fmt::format(", micro-batch {}, checkpointing {}{}{}{}{}{}", job.batch, checkpointing_in_words(job),
                            job.activation_offload ? ", activations offloaded" : "",
                            job.attention == Attention::flash ? ", FlashAttention-2" : "",
                            job.uses_liger ? ", Liger" : "", job.packs ? ", packed" : "",
                            job.is_padding_free ? ", padding-free" : "");
}

}  // namespace memplan
