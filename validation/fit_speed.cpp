// Fits the speed constants to runs. Reads a JSON list of {arguments, source, tokens_per_second} from standard input,
// where the arguments are those of `memplan check`. Prints the constants, the runs' traits, and each run's speed by
// constants that were fitted without its source.

#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>
#include <unsupported/Eigen/LevenbergMarquardt>

#include "cli/host/native_host.hpp"
#include "cli/options.hpp"
#include "model_specs/job/trainer.hpp"
#include "simulator/analysis/speed.hpp"
#include "simulator/analysis/step_time.hpp"
#include "simulator/loops/training.hpp"
#include "trainers/registry.hpp"

namespace memplan {
namespace {

// Where the fit starts, and stays for a constant that no run tells anything about.
constexpr SpeedConstants kPrior = {.matmul_share = 0.9,
                                   .attention_share = 0.7,
                                   .memory_share = 0.8,
                                   .cached_share = 0.35,
                                   .link_share = 0.7,
                                   .pcie_share = 0.4,
                                   .network_share = 0.5,
                                   .kernel_seconds = 2e-06,
                                   .dequantized_bytes = 2,
                                   .launch_seconds = 2e-05,
                                   .module_hook_seconds = 0.0001,
                                   .parameter_hook_seconds = 0.0001,
                                   .shard_view_seconds = 5e-06,
                                   .dequantization_seconds = 5e-05,
                                   .host_update_bytes_per_second = 4e+09};
constexpr double kPriorWeight = 0.1;  // a constant that is off by a factor of e costs what a source off by 10% does
constexpr int kMostEvaluations = 100'000;  // Eigen's default of 400 also counts those of the numerical derivatives.

struct Run {
  std::string source;
  Scenario scenario;
  StepWork step;
  double measured = 0;

  double speed(const SpeedConstants& constants) const {
    return tokens_per_step(scenario) / step_seconds(step, scenario.cluster, constants);
  }
};

Run simulate(const Json& entry) {
  std::vector<std::string> words = entry.at("arguments");
  words.insert(words.begin(), "check");
  const NativeHost host;
  const Scenario scenario = resolve(read_sources(parse_options(words, host).request, host));
  const Recording recording = record_training(scenario, timed_workload(scenario));
  return {entry.at("source"), scenario, recording.step, entry.at("tokens_per_second")};
}

// No kernel beats the card's own rates.
SpeedConstants scaled(const Eigen::VectorXd& logarithms) {
  SpeedConstants constants = kPrior;
  for (std::size_t i = 0; i < kSpeedConstants.size(); ++i) {
    double& value = constants.*kSpeedConstants[i].value;
    value *= std::exp(logarithms[static_cast<Eigen::Index>(i)]);
    if (kSpeedConstants[i].name.ends_with("_share")) value = std::min(value, 1.0);
  }
  return constants;
}

// Its square grows like the error itself once that is large, so that one slow cluster does not bend every constant.
double softened(double error) {
  constexpr double kKnee = 0.1;
  return std::copysign(std::sqrt(2 * kKnee * (std::hypot(kKnee, error) - kKnee)), error);
}

// What the solver squares and sums: each constant's distance from the prior, and then each run's error.
class Residuals : public Eigen::DenseFunctor<double> {
 public:
  explicit Residuals(std::vector<const Run*> runs)
      : DenseFunctor(kSpeedConstants.size(), static_cast<int>(kSpeedConstants.size() + runs.size())),
        runs_(std::move(runs)) {
    for (const Run* run : runs_) ++runs_of_source_[run->source];
  }

  // Each source weighs the same, however many runs it has.
  int operator()(const Eigen::VectorXd& logarithms, Eigen::VectorXd& residuals) const {
    const SpeedConstants constants = scaled(logarithms);
    residuals.head(inputs()) = kPriorWeight * logarithms;
    Eigen::Index row = inputs();
    for (const Run* run : runs_) {
      const double error = softened(std::log(run->speed(constants) / run->measured));
      residuals[row++] = error / std::sqrt(runs_of_source_.at(run->source));
    }
    return 0;
  }

 private:
  std::vector<const Run*> runs_;
  std::map<std::string, double> runs_of_source_;
};

SpeedConstants fit(const std::vector<Run>& runs, const std::string& left_out) {
  std::vector<const Run*> kept;
  for (const Run& run : runs) {
    if (run.source != left_out) kept.push_back(&run);
  }
  Eigen::NumericalDiff<Residuals, Eigen::Central> residuals{Residuals(std::move(kept))};
  Eigen::LevenbergMarquardt solver(residuals);
  solver.setMaxfev(kMostEvaluations);
  Eigen::VectorXd logarithms = Eigen::VectorXd::Zero(residuals.inputs());
  solver.minimize(logarithms);
  if (solver.info() != Eigen::Success) throw std::runtime_error("the speed fit did not converge");
  return scaled(logarithms);
}

Json fit_and_cross_validate(const std::vector<Run>& runs) {
  Json result;
  const SpeedConstants constants = fit(runs, "");
  for (const auto& [name, value] : kSpeedConstants) result["constants"][name] = constants.*value;
  std::map<std::string, SpeedConstants> without;
  std::set<std::string> traits;
  for (const Run& run : runs) {
    if (!without.contains(run.source)) without[run.source] = fit(runs, run.source);
    result["fitted"].push_back(run.speed(constants));
    result["held_out"].push_back(run.speed(without[run.source]));
    for (const std::string& trait : speed_traits(run.scenario)) traits.insert(trait);
  }
  result["traits"] = traits;
  return result;
}

}  // namespace
}  // namespace memplan

int main() try {
  std::vector<memplan::Run> runs;
  for (const memplan::Json& entry : memplan::Json::parse(std::cin)) runs.push_back(memplan::simulate(entry));
  std::cout << memplan::fit_and_cross_validate(runs) << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
