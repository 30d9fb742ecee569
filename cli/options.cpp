#include "cli/options.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <sstream>

#include "support/text.hpp"
#include "trainers/common/hardware.hpp"
#include "trainers/common/pasted_command.hpp"
#include "trainers/registry.hpp"

namespace memplan {
namespace {

constexpr double kMostHostGib = 1 << 17;
constexpr Count kLargestImageSide = 1 << 16;
constexpr Count kMostPictures = 1 << 16;
constexpr Count kMostTotalTokens = 1'000'000'000'000'000;
constexpr double kMostPrice = 1e12;

constexpr const char* kExamples = R"(Examples:
  memplan check train.yaml --device a100-80gb --devices 8
  memplan check model_name_or_path=Qwen/Qwen3-8B bf16=true cutoff_len=8192 --device rtx-4090
  memplan check --device h200 --html step.html -- llamafactory-cli train --stage sft --model_name_or_path Qwen/Qwen3-8B
  memplan plan train.yaml --device ascend-910b3 --devices 8 --host-memory 1500 --out planned
  memplan plan train.yaml --device l40s --devices 4 --goal length --keep deepspeed
  memplan compare train.yaml --host-memory 512 --total-tokens 2e9 --price h200=3.5 --price l40s=0.9
  memplan check train.yaml --device l40s --devices 3 --lengths lengths.txt
  memplan diagnose train.log --config train.yaml --devices 3

Exit status: 0 fits (or a plan or a cause was found), 1 does not fit or crashes (or none was), 2 bad input.)";

template <typename Number, typename Target>
CLI::Option* add_number(CLI::App& command, const std::string& name, Target& target, Number least, Number most,
                        const std::string& help) {
  constexpr bool kIsWhole = std::is_integral_v<Number>;
  const auto read = [=, &target](const std::string& text) {
    const std::optional<double> number = parse_number(text);
    if (!number || *number < static_cast<double>(least) || *number > static_cast<double>(most) ||
        (kIsWhole && *number != std::floor(*number))) {
      throw InputError(fmt::format("{} {}: write a {} from {} to {}", name, text,
                                   kIsWhole ? "whole number" : "number of GiB", least, most));
    }
    target = static_cast<Number>(*number);
  };
  return command.add_option_function<std::string>(name, read, help)->type_name(kIsWhole ? "N" : "GIB");
}

void add_job_options(CLI::App& command, Request& request) {
  command.add_option("--trainer", request.trainer, "Whose settings they are, where they do not say")
      ->check(CLI::IsMember(trainer_ids()));
  add_number<Count>(command, "--nodes", request.nodes, 1, kMostRanks, "Nodes (default: as many as the ranks fill)");
  add_number<double>(command, "--device-memory", request.device_memory_gib, 1, kMostDeviceGib,
                     "The total that PyTorch reports");
  add_number<double>(command, "--host-memory", request.host_memory_gib, 1, kMostHostGib,
                     "RAM of a node (default: the usual for the device)");
  add_number<Count>(command, "--tokens", request.tokens, 1, kLongestSample,
                    "Length of every sample (default: the worst batch)");
  command.add_option("--accelerate", request.accelerate, "The config of `accelerate launch`, for FSDP or DeepSpeed")
      ->type_name("FILE");
  command.add_option("--lengths", request.lengths, "The dataset's lengths, from `python -m memplan.lengths`")
      ->type_name("FILE");
  add_number<Count>(command, "--image-size", request.media.image_side, 1, kLargestImageSide,
                    "Every sample holds a square image of this side")
      ->type_name("PX");
  add_number<Count>(command, "--images", request.media.images, 0, kMostPictures, "Images in every sample");
  add_number<Count>(command, "--video-frames", request.media.video_frames, 1, kMostPictures,
                    "Every sample holds a video of this many frames");
  command.add_option("--assume-family", request.assumed_family, "Take an unknown model_type for this one")
      ->type_name("NAME");
  add_number<double>(command, "--margin", request.margin_gib, 0, kMostDeviceGib, "Device memory to keep free");
  command.add_option("--env", request.environment, "A variable of the job's environment; may be repeated")
      ->type_name("NAME=VALUE")
      ->allow_extra_args(false);
  command
      .add_option("--stack", request.stack,
                  "Library versions, as in transformers=4.51.3,torch=2.6.0 (default: those installed, or the newest)")
      ->type_name("LIST");
}

void add_hardware_options(CLI::App& command, Request& request) {
  command.add_option("--device", request.device, "A name from `memplan devices`, or a YAML description")
      ->type_name("NAME");
  add_number<Count>(command, "--devices", request.devices, 1, kMostRanks, "Ranks in all (default: 1)");
}

void add_keep_option(CLI::App& command, Constraints& constraints) {
  command.add_option("--keep", constraints.kept, "Settings that stay as they are")
      ->type_name("KEY,…")
      ->delimiter(',')
      ->allow_extra_args(false);
}

void add_allow_option(CLI::App& command, Constraints& constraints, const std::vector<std::string>& choices,
                      const char* help) {
  const auto allow = [&](const std::vector<std::string>& names) {
    const auto has = [&](const char* name) { return std::ranges::count(names, name) > 0; };
    constraints.allows_8bit_optimizer = has("optimizer");
    constraints.allows_lora = has("lora");
    constraints.allows_quantization = has("quantization");
    constraints.allows_fsdp = has("fsdp");
    constraints.allows_megatron = has("megatron");
  };
  command.add_option_function<std::vector<std::string>>("--allow", allow, help)
      ->check(CLI::IsMember(choices))
      ->delimiter(',')
      ->allow_extra_args(false);
}

void add_plan_options(CLI::App& command, Options& options) {
  Constraints& constraints = options.constraints;
  const auto set_goal = [&](const std::string& name) {
    constraints.goal = name == "speed" ? Goal::speed : name == "length" ? Goal::length : Goal::change;
  };
  command
      .add_option_function<std::string>("--goal", set_goal,
                                        "The fastest plan (default), the longest cutoff, or the fewest edits")
      ->check(CLI::IsMember({"speed", "length", "change"}));
  add_keep_option(command, constraints);
  add_allow_option(command, constraints, {"optimizer", "lora", "quantization", "fsdp", "megatron"},
                   "8-bit AdamW, LoRA and 4-bit weights, which change what is learned; other back ends");
  command.add_option("--out", options.out, "Write train.yaml, launch.sh and the back end's config to this folder")
      ->type_name("DIR");
  command
      .add_option_function<std::string>(
          "--print", [&](const std::string&) { constraints.needs_deepspeed = true; },
          "Put only the DeepSpeed JSON on standard output")
      ->check(CLI::IsMember({"deepspeed"}))
      ->excludes("--json");
}

void add_diagnose_options(CLI::App& command, Options& options) {
  command.add_option("log", options.log, "The job's output, or - for standard input")->type_name("")->required();
  command.add_option("settings", options.request.overrides, "Any key=value of the job")->type_name("");
  command.add_option("--config", options.request.config, "The job's config, to find the tensor, the length and a fix")
      ->type_name("FILE");
  add_hardware_options(command, options.request);
}

struct MarketWords {
  std::vector<std::string> devices;
  std::vector<std::string> prices;
};

void add_compare_options(CLI::App& command, Options& options, MarketWords& words) {
  command.add_option("--device", words.devices, "Devices to compare (default: all of `memplan devices`)")
      ->type_name("NAME,…")
      ->delimiter(',')
      ->allow_extra_args(false);
  add_number<Count>(command, "--devices", options.request.devices, 1, kMostRanks,
                    "Ranks in all (default: the fewest that fit)");
  add_keep_option(command, options.constraints);
  add_allow_option(command, options.constraints, {"fsdp", "megatron"}, "Other back ends");
  add_number<Count>(command, "--total-tokens", options.market.total_tokens, 1, kMostTotalTokens,
                    "Tokens of the whole run, to give its hours");
  command.add_option("--price", words.prices, "Of one such device for an hour, to give the cost; may be repeated")
      ->type_name("NAME=PRICE")
      ->allow_extra_args(false)
      ->needs("--total-tokens");
  command.add_flag("--csv", options.csv, "Print CSV")->excludes("--json");
}

std::vector<Offer> read_offers(const MarketWords& words, const Host& host) {
  std::vector<Offer> offers;
  for (const std::string& name : words.devices) offers.push_back({find_device(name, host)});
  for (const Device& device : offers.empty() ? catalog_devices() : std::vector<Device>()) offers.push_back({device});
  for (const std::string& text : words.prices) {
    const std::size_t sign = text.rfind('=');
    const std::optional<double> price = sign == std::string::npos ? std::nullopt : parse_number(text.substr(sign + 1));
    if (!price || *price < 0 || *price > kMostPrice) {
      throw InputError(fmt::format("--price {}: write a name and a number, as in h200=3.5", text));
    }
    const auto named = [&](const std::string& name) {
      return std::ranges::find_if(offers, [&](const Offer& offer) { return offer.device.name == name; });
    };
    auto offer = named(text.substr(0, sign));
    if (offer == offers.end()) offer = named(find_device(text.substr(0, sign), host).name);
    if (offer == offers.end()) {
      throw InputError(fmt::format("--price {}: not among the devices that --device names", text));
    }
    offer->price = price;
  }
  return offers;
}

void complete_market(bool counts_devices, const MarketWords& words, const Host& host, Options& options) {
  Request& request = options.request;
  Market& market = options.market;
  market.offers = read_offers(words, host);
  options.compared = words.devices;
  market.finds_fewest = !counts_devices;
  if (request.nodes && market.finds_fewest) throw InputError("--nodes: needs --devices");
  if (request.device_memory_gib) {
    if (market.offers.size() > 1) {
      throw InputError("--device-memory: needs one --device; describe several in YAML files");
    }
    market.offers.front().device.total = from_gib(*request.device_memory_gib);
    market.offers.front().device.total_is_assumed = false;
  }
  request.device = words.devices.empty() ? market.offers.front().device.name : words.devices.front();
}

bool needs_device(Command command) { return command == Command::check || command == Command::plan; }

bool takes_job(Command command) {
  return needs_device(command) || command == Command::compare || command == Command::diagnose;
}

// The first argument is the config unless it is a key=value.
void take_config(const Host& host, Request& request) {
  if (request.overrides.empty()) return;
  const std::string& first = request.overrides.front();

  if (first.find('=') != std::string::npos && !host.open(first)) return;
  request.config = first;
  request.overrides.erase(request.overrides.begin());
}

}  // namespace

Options parse_options(const std::vector<std::string>& arguments, const Host& host) {
  Options options;
  const auto dashes = std::ranges::find(arguments, "--");
  CLI::App app("Simulates the memory of an LLM fine-tuning job, and finds settings that fit.", "memplan");
  app.footer(kExamples);
  app.set_version_flag("--version", "memplan " MEMPLAN_VERSION);
  app.require_subcommand(0, 1);
  const auto add_command = [&](const char* name, Command command, const char* help) {
    CLI::App* added = app.add_subcommand(name, help)->callback([&options, command] { options.command = command; });
    if (needs_device(command)) add_hardware_options(*added, options.request);
    if (command == Command::diagnose) add_diagnose_options(*added, options);
    if (takes_job(command)) add_job_options(*added, options.request);
    if (needs_device(command) || command == Command::compare) {
      added->add_option("config", options.request.overrides, "The trainer's YAML or JSON file, then any key=value")
          ->type_name("");
      added->add_option("--html", options.html, "Write a page with charts")->type_name("FILE");
    }
    added->footer(kExamples);
    added->add_flag("--json", options.json, "Print JSON");
    return added;
  };
  CLI::App* check = add_command("check", Command::check, "Will the job fit, and what fills the device");
  check->add_option("--snapshot", options.snapshot, "Write the run for PyTorch's memory viewer")->type_name("FILE");
  check->add_option("--dot", options.dot, "Write the last layer's lifetime graph for Graphviz")->type_name("FILE");
  add_plan_options(*add_command("plan", Command::plan, "Find the best settings that fit"), options);
  CLI::App* compare = add_command("compare", Command::compare, "Plan the job on each kind of device");
  MarketWords words;
  add_compare_options(*compare, options, words);
  add_command("diagnose", Command::diagnose, "Name the cause of a failed run from its log");
  add_command("models", Command::models, "List the built-in models");
  add_command("devices", Command::devices, "List the built-in devices");

  try {
    app.parse(std::vector(std::make_reverse_iterator(dashes), arguments.rend()));
  } catch (const CLI::Success& help) {
    std::ostringstream text;
    app.exit(help, text);
    return {.command = Command::help, .help = text.str()};
  } catch (const CLI::ParseError& error) {
    throw InputError(fmt::format("{}; see `memplan --help`", error.what()));
  }
  if (app.get_subcommands().empty()) {
    throw InputError("name a command: check, plan, compare, diagnose, models or devices; see `memplan --help`");
  }
  if (options.command != Command::diagnose) take_config(host, options.request);
  if (!takes_job(options.command)) return options;
  options.request.counts_devices = app.get_subcommands().front()->count("--devices") > 0;
  add_pasted_command({dashes == arguments.end() ? dashes : dashes + 1, arguments.end()}, host, options.request);
  if (options.command == Command::compare) complete_market(options.request.knows_devices(), words, host, options);
  if (needs_device(options.command) && options.request.device.empty()) {
    throw InputError("--device: missing; name one that `memplan devices` lists");
  }
  return options;
}

}  // namespace memplan
