#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "cli/commands.hpp"
#include "support/document.hpp"
#include "support/memory_host.hpp"
#include "support/run_all.hpp"
#include "support/units.hpp"
#include "tests/unit/catch.hpp"

namespace {

std::atomic<int> threads_started = 0;

}  // namespace

// Every thread of this program starts here, and is counted.
extern "C" __attribute__((visibility("default"))) int pthread_create(pthread_t* thread,
                                                                     const pthread_attr_t* attributes,
                                                                     void* (*routine)(void*), void* argument) noexcept {
  ++threads_started;
  return reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"))(thread, attributes, routine,
                                                                                         argument);
}

namespace memplan {
namespace {

// The folder `/jobs` exists only in memory.
MemoryHost host_with_job() {
  return MemoryHost(
      {{"/jobs/train.yaml",
        "model_name_or_path: model\nfinetuning_type: full\nbf16: true\ncutoff_len: 4096\ndeepspeed: ds.json\n"},
       {"/jobs/ds.json", R"({"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 1}})"},
       {"/jobs/model/config.json",
        R"({"model_type": "llama", "dtype": "bfloat16", "vocab_size": 32000, "hidden_size": 4096,
                        "intermediate_size": 11008, "num_hidden_layers": 16, "num_attention_heads": 32})"}});
}

std::vector<std::string> on_four_cards(std::vector<std::string> words) {
  words.insert(words.end(), {"--device", "rtx-4090", "--devices", "4", "--json"});
  return words;
}

TEST_CASE("check and plan run on files in memory, and start no thread") {
  MemoryHost host = host_with_job();
  const int before = threads_started;

  const Outcome checked = run_command(on_four_cards({"check", "/jobs/train.yaml"}), host);
  INFO(checked.errors);
  REQUIRE(checked.status == 1);
  constexpr Count kWidth = 4096;
  constexpr Count kLayer = kWidth * (4 * 4096 + 3 * 11008 + 2);
  CHECK(Json::parse(checked.output)["parameters"]["total"] == 16 * kLayer + kWidth * (2 * 32000 + 1));

  const Outcome planned = run_command(on_four_cards({"plan", "/jobs/train.yaml", "--out", "/jobs/plan"}), host);
  REQUIRE(planned.status == 0);
  CHECK(host.list("/jobs/plan") ==
        std::vector<std::string>{"ds_config.json", "launch.sh", "requirements.txt", "train.yaml"});
  const Outcome rechecked =
      run_command(on_four_cards({"check", "/jobs/plan/train.yaml", "model_name_or_path=/jobs/model"}), host);
  CHECK(Json::parse(rechecked.output)["verdict"] == "fits");
  CHECK(threads_started == before);
}

TEST_CASE("threads change no answer") {
  struct ThreadedHost : MemoryHost {
    ThreadedHost() : MemoryHost(host_with_job()) {}
    std::size_t threads() const override { return 4; }
  } threaded;
  MemoryHost plain = host_with_job();
  const std::vector<std::string> arguments = on_four_cards({"plan", "/jobs/train.yaml"});
  const int before = threads_started;
  CHECK(run_command(arguments, threaded).output == run_command(arguments, plain).output);
  CHECK(threads_started > before);
}

TEST_CASE("run_all ends every task, and then throws the first error") {
  const AllowThreads threads(2);
  bool has_ended = false;
  const std::vector<Task> tasks = {[] { throw std::range_error("first"); }, [] { throw std::logic_error("second"); },
                                   [&] { has_ended = true; }};
  CHECK_THROWS_AS(run_all(tasks), std::range_error);
  CHECK(has_ended);
}

}  // namespace
}  // namespace memplan
