#include "cli/options.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <sstream>

#include "cli/help.hpp"
#include "cli/read_job.hpp"
#include "model_specs/families/catalog.hpp"
#include "support/text.hpp"
#include "trainers/common/hardware.hpp"
#include "trainers/common/hub.hpp"
#include "trainers/common/local_devices.hpp"
#include "trainers/common/pasted_command.hpp"
#include "trainers/common/shell.hpp"
#include "trainers/registry.hpp"

namespace memplan {
namespace {

constexpr double kMostHostGib = 1 << 17;
constexpr Count kLargestImageSide = 1 << 16;
constexpr Count kMostPictures = 1 << 16;
constexpr Count kMostTotalTokens = 1'000'000'000'000'000;
constexpr double kMostPrice = 1e12;

constexpr double kMostGigabytesPerSecond = 1e6;
constexpr double kMostHours = 1e6;
constexpr std::size_t kMostCounts = 16;

// A kind of number, as the help and the errors name it.
struct Unit {
  const char* placeholder;
  const char* words;
};

constexpr Unit kGibibytes{"GIB", "number of GiB"};

template <typename Number>
Number read_number(const std::string& name, const std::string& text, Number least, Number most, const char* words) {
  const std::optional<double> number = parse_number(text);
  if (!number || *number < static_cast<double>(least) || *number > static_cast<double>(most) ||
      (std::is_integral_v<Number> && *number != std::floor(*number))) {
    throw InputError(fmt::format("{} {}: write a {} from {} to {}", name, text, words, least, most));
  }
  return static_cast<Number>(*number);
}

template <typename Number, typename Target>
CLI::Option* add_number(CLI::App& command, const std::string& name, Target& target, Number least, Number most,
                        const std::string& help,
                        Unit unit = std::is_integral_v<Number> ? Unit{"N", "whole number"} : kGibibytes) {
  const auto read = [=, &target](const std::string& text) {
    target = read_number(name, text, least, most, unit.words);
  };
  return command.add_option_function<std::string>(name, read, help)->type_name(unit.placeholder);
}

// What a job runs on, apart from the kind and the number of its devices.
void add_machine_options(CLI::App& command, Request& request) {
  add_number<Count>(command, "--nodes", request.nodes, 1, kMostRanks,
                    "How many machines the devices are in (default: as few as usual servers need)");
  add_number<double>(command, "--device-memory", request.device_memory_gib, 1, kMostDeviceGib,
                     "A device's memory, as PyTorch reports it");
  add_number<double>(command, "--host-memory", request.host_memory_gib, 1, kMostHostGib,
                     "The RAM of each machine (default: what is usual for the device)");
  add_number<double>(command, "--network", request.network_gb_per_s, 0.01, kMostGigabytesPerSecond,
                     "The speed of each machine's network; 100 Gbit/s is 12.5", {"GB_PER_S", "number of GB a second"});
  add_number<double>(command, "--margin", request.margin_gib, 0, kMostDeviceGib,
                     "Device memory to keep free for safety");
  command.add_option("--env", request.environment, "A variable of the job's environment; may be repeated")
      ->type_name("NAME=VALUE")
      ->allow_extra_args(false);
  command
      .add_option("--stack", request.stack,
                  "Library versions, as in transformers=4.51.3,torch=2.6.0 (default: those installed, or the newest)")
      ->type_name("LIST");
  command
      .add_option("--assume-family", request.assumed_family,
                  "Treat a model of an unknown model_type as one of this type")
      ->type_name("NAME");
}

void add_job_options(CLI::App& command, Request& request) {
  add_machine_options(command, request);
  command.add_option("--trainer", request.trainer, "The program that the settings are for, if they do not show it")
      ->check(CLI::IsMember(trainer_ids()));
  add_number<Count>(command, "--tokens", request.tokens, 1, kLongestSample,
                    "Every sample has this many tokens (default: the worst that the cutoff allows)");
  command.add_option("--accelerate", request.accelerate, "The config of `accelerate launch`, for FSDP or DeepSpeed")
      ->type_name("FILE");
  command.add_option("--lengths", request.lengths, "The lengths of your samples, from `python -m memplan.lengths`")
      ->type_name("FILE");
  add_number<Count>(command, "--image-size", request.media.image_side, 1, kLargestImageSide,
                    "Every sample holds a square image of this side")
      ->type_name("PX");
  add_number<Count>(command, "--images", request.media.images, 0, kMostPictures, "Every sample holds this many images");
  add_number<Count>(command, "--video-frames", request.media.video_frames, 1, kMostPictures,
                    "Every sample holds a video of this many frames");
  add_number<Count>(command, "--audio-seconds", request.media.audio_seconds, 1, kMostPictures,
                    "Every sample holds this much sound");
}

void add_hardware_options(CLI::App& command, Request& request, const char* fallback) {
  command
      .add_option("--device", request.device,
                  fmt::format("A name from `memplan devices`, or a YAML description (default: {})", fallback))
      ->type_name("NAME");
  add_number<Count>(command, "--devices", request.devices, 1, kMostRanks,
                    "How many devices the job runs on, in all machines");
}

void add_keep_option(CLI::App& command, Constraints& constraints) {
  command.add_option("--keep", constraints.kept, "Settings that a plan must leave as they are")
      ->type_name("KEY,…")
      ->delimiter(',')
      ->allow_extra_args(false);
}

void add_allow_option(CLI::App& command, Constraints& constraints, const std::vector<std::string>& choices,
                      const char* help) {
  const auto allow = [&](const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      constraints.allowed.insert(
          static_cast<Allowance>(std::ranges::find(kAllowanceNames, name) - kAllowanceNames.begin()));
    }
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
      .add_option_function<std::string>(
          "--goal", set_goal, "What to aim for: the most speed (default), the longest samples, or the fewest changes")
      ->check(CLI::IsMember({"speed", "length", "change"}));
  add_keep_option(command, constraints);
  add_allow_option(command, constraints, {kAllowanceNames.begin(), kAllowanceNames.end()},
                   "More that a plan may use: 8-bit AdamW, LoRA, 4-bit weights or packing, which change what is "
                   "learned; or FSDP or Megatron");
  command.add_option("--out", options.out, "Write the files that run the plan to this folder")->type_name("DIR");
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
  command
      .add_option("--config", options.request.config,
                  "The job's config or shell script, to find the tensor, the length and a fix")
      ->type_name("FILE");
  add_hardware_options(command, options.request, "the one that the log suggests");
}

void add_explore_options(CLI::App& command, Options& options) {
  command.add_option("model", options.model, "A name from `memplan models`, an id on the Hub, or a folder")
      ->type_name("")
      ->required();
  command.add_option("settings", options.request.overrides, "Any key=value of the trainer, such as cutoff_len=8192")
      ->type_name("");
  command
      .add_option("--trainer", options.request.trainer,
                  "The trainer to plan for (default: " + trainer_ids().front() + ')')
      ->check(CLI::IsMember(trainer_ids()));
  add_machine_options(command, options.request);
  command.add_option("--out", options.out, "Write a starter config that trains on demo data to this folder")
      ->type_name("DIR");
  const auto set_method = [&](const std::string& name) {
    options.method = name == "full" ? TuningMethod::full : name == "lora" ? TuningMethod::lora : TuningMethod::qlora;
  };
  command
      .add_option_function<std::string>("--method", set_method,
                                        "The method of that config (default: the one that suits the hardware)")
      ->check(CLI::IsMember({"full", "lora", "qlora"}));
}

struct MarketWords {
  std::vector<std::string> devices;
  std::vector<std::string> counts;
  std::vector<std::string> prices;
};

void add_compare_options(CLI::App& command, Options& options, MarketWords& words) {
  command.add_option("--device", words.devices, "Devices to compare (default: all of `memplan devices`)")
      ->type_name("NAME,…")
      ->delimiter(',')
      ->allow_extra_args(false);
  command
      .add_option("--devices", words.counts,
                  "The numbers of each device to try (default: the fewest that fit, a whole machine, and what a "
                  "deadline needs)")
      ->type_name("N,…")
      ->delimiter(',')
      ->allow_extra_args(false);
  add_keep_option(command, options.constraints);
  add_allow_option(command, options.constraints, {"fsdp", "megatron"}, "Plans may also use FSDP or Megatron");
  add_number<Count>(command, "--total-tokens", options.market.total_tokens, 1, kMostTotalTokens,
                    "The tokens of the whole run, all epochs together; gives the hours");
  add_number<double>(command, "--deadline", options.market.deadline_hours, 0.01, kMostHours,
                     "Recommend only what finishes within this time", {"HOURS", "number of hours"})
      ->needs("--total-tokens");
  command
      .add_option("--price", words.prices,
                  "What one such device costs for an hour; gives the cost, and may be repeated")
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

// The job's own batch sizes are for the first of them.
void read_counts(const MarketWords& words, Options& options) {
  std::vector<Count>& counts = options.market.counts;
  if (words.counts.size() > kMostCounts) {
    throw InputError(fmt::format("--devices: name at most {} numbers", kMostCounts));
  }
  for (const std::string& text : words.counts) {
    const auto count = read_number<Count>("--devices", text, 1, kMostRanks, "whole number");
    if (std::ranges::count(counts, count) == 0) counts.push_back(count);
  }
  if (!counts.empty()) options.request.devices = counts.front();
}

void complete_market(const MarketWords& words, const Host& host, Options& options) {
  Request& request = options.request;
  Market& market = options.market;
  market.offers = read_offers(words, host);
  options.compared = words.devices;
  if (market.counts.empty() && request.knows_devices()) market.counts = {request.devices};
  if (request.nodes && market.counts.size() != 1) throw InputError("--nodes: needs --devices with one number");
  if (request.device_memory_gib) {
    if (market.offers.size() > 1) {
      throw InputError("--device-memory: needs one --device; describe several in YAML files");
    }
    market.offers.front().device.total = from_gib(*request.device_memory_gib);
    market.offers.front().device.total_is_assumed = false;
  }
  request.device = words.devices.empty() ? market.offers.front().device.name : words.devices.front();
}

bool needs_device(Command command) {
  return command == Command::explore || command == Command::check || command == Command::plan;
}
bool takes_config(Command command) {
  return command == Command::check || command == Command::plan || command == Command::compare;
}

// A folder or a name cannot be a config, but a newcomer will try the model there first.
void refuse_model(const std::string& config, const Host& host) {
  if (config.empty() || host.open(config)) return;
  const bool has_ending = config.ends_with(".yaml") || config.ends_with(".yml") || config.ends_with(".json");
  const bool is_name = !has_ending && !host.exists(config) && (is_hub_id(config) || find_in_catalog(config));
  if (!is_name && !host.exists(config + "/config.json")) return;
  throw InputError(
      fmt::format("{0}: this looks like a model, and not a training config; `memplan explore {0}` says whether and how "
                  "you can fine-tune it",
                  shell_quoted(config)));
}

// The first argument is the config unless it is a key=value.
void take_config(const Host& host, Request& request) {
  if (request.overrides.empty()) return;
  const std::string& first = request.overrides.front();

  if (first.find('=') != std::string::npos && !host.open(first)) return;
  request.config = first;
  request.overrides.erase(request.overrides.begin());
  refuse_model(request.config, host);
}

}  // namespace

Options parse_options(const std::vector<std::string>& arguments, const Host& host) {
  Options options;
  const auto dashes = std::ranges::find(arguments, "--");
  CLI::App app("Tells you whether an LLM fine-tuning job fits on your GPUs or NPUs, and finds settings that do.",
               "memplan");
  app.footer(kProgramHelp);
  app.set_version_flag("--version", "memplan " MEMPLAN_VERSION);
  app.require_subcommand(0, 1);
  const auto add_command = [&](const char* name, Command command, const char* help, const char* examples) {
    CLI::App* added = app.add_subcommand(name, help)->callback([&options, command] { options.command = command; });
    if (needs_device(command)) add_hardware_options(*added, options.request, "this machine's cards");
    if (command == Command::diagnose) add_diagnose_options(*added, options);
    if (takes_config(command) || command == Command::diagnose) add_job_options(*added, options.request);
    if (takes_config(command)) {
      added
          ->add_option("config", options.request.overrides,
                       "The trainer's YAML or JSON file or a shell script, then any key=value")
          ->type_name("");
      added->add_option("--html", options.html, "Write a page with charts")->type_name("FILE");
    }
    added->footer(examples);
    added->add_flag("--json", options.json, "Print JSON");
    return added;
  };
  add_explore_options(*add_command("explore", Command::explore,
                                   "Say whether and how a model can be fine-tuned on your hardware", kExploreHelp),
                      options);
  CLI::App* check =
      add_command("check", Command::check, "Say whether a job fits, and what fills the device", kCheckHelp);
  check->add_option("--snapshot", options.snapshot, "Write the run for PyTorch's memory viewer")->type_name("FILE");
  check->add_option("--dot", options.dot, "Write the last layer's tensors as a graph for Graphviz")->type_name("FILE");
  add_plan_options(*add_command("plan", Command::plan, "Find the best settings with which a job fits", kPlanHelp),
                   options);
  MarketWords words;
  add_compare_options(
      *add_command("compare", Command::compare, "Compare hardware for a job, by time and cost", kCompareHelp), options,
      words);
  add_command("diagnose", Command::diagnose, "Name the cause of a failed run from its log", kDiagnoseHelp);
  // It serves `python -m memplan.lengths`, and so is left out of the help.
  const CLI::App* read = add_command("read", Command::check, "", "")->group("");
  add_command("models", Command::models, "List the built-in models", kModelsHelp);
  add_command("devices", Command::devices, "List the built-in devices", kDevicesHelp);

  try {
    app.parse(std::vector(std::make_reverse_iterator(dashes), arguments.rend()));
  } catch (const CLI::Success& help) {
    std::ostringstream text;
    app.exit(help, text);
    return {.command = Command::help, .help = text.str()};
  } catch (const CLI::ParseError& error) {
    const std::string command = app.get_subcommands().empty() ? "" : app.get_subcommands().front()->get_name() + ' ';
    throw InputError(fmt::format("{}; see `memplan {}--help`", error.what(), command));
  }
  if (app.get_subcommands().empty()) {
    throw InputError(
        "name a command: explore, check, plan, compare, diagnose, models or devices; see `memplan --help`");
  }
  if (options.command == Command::models || options.command == Command::devices) return options;
  Request& request = options.request;
  if (takes_config(options.command)) take_config(host, request);
  if (options.command == Command::explore && dashes != arguments.end()) {
    throw InputError(
        "explore takes a model and no command after --; `memplan check` and `memplan plan` read a command");
  }
  read_counts(words, options);
  request.counts_devices = app.get_subcommands().front()->count("--devices") > 0 || read->parsed();
  add_pasted_command({dashes == arguments.end() ? dashes : dashes + 1, arguments.end()}, host, request);
  if (read->parsed()) return {.command = Command::help, .help = job_as_read(request, host)};
  if (options.command == Command::compare) complete_market(words, host, options);
  if (needs_device(options.command) && request.device.empty()) take_local_devices(host, request);
  return options;
}

}  // namespace memplan
