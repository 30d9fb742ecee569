#include "cli/reports/cost_chart.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "cli/reports/compare_words.hpp"
#include "cli/reports/html.hpp"
#include "cli/reports/words.hpp"
#include "planner/ranking.hpp"

namespace memplan {
namespace {

constexpr double kLeft = 64;
constexpr double kRight = 940;
constexpr double kTop = 26;
constexpr double kBottom = 360;

struct Dot {
  const Option* option = nullptr;
  double hours = 0;
  double cost = 0;
  bool is_recommended = false;
};

// It is logarithmic, since the options lie orders of magnitude apart.
struct Axis {
  double least = 1;
  double most = 1;
  double start = 0;
  double end = 0;

  double operator()(double value) const {
    return start + (end - start) * std::log(value / least) / std::log(most / least);
  }

  std::vector<double> ticks() const {
    std::vector<double> found;
    for (auto power = static_cast<int>(std::floor(std::log10(least))); power <= std::log10(most); ++power) {
      for (const double digit : {1, 2, 5}) {
        const double tick = digit * std::pow(10, power);
        if (tick >= least && tick <= most && (digit == 1 || most < 1000 * least)) found.push_back(tick);
      }
    }
    return found;
  }
};

// The recommended one comes first, so that its name is never crowded out.
std::vector<Dot> dots_of(const Comparison& comparison, bool is_priced) {
  constexpr double kBillionPerHour = 1e9 / 3600;
  std::vector<Dot> dots;
  for (std::size_t i = 0; const Option& option : comparison.options) {
    const bool is_recommended = comparison.recommended == i++;
    if (!option.tokens_per_second || (is_priced && option.cost.value_or(0) <= 0)) continue;
    const double hours = option.hours.value_or(kBillionPerHour / *option.tokens_per_second);
    const double cost = is_priced ? option.cost.value_or(0) : hours * static_cast<double>(option.devices.value_or(1));
    dots.insert(is_recommended ? dots.begin() : dots.end(), {&option, hours, cost, is_recommended});
  }
  return dots;
}

std::string label(double x, double y, const char* anchor, const std::string& html) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor, html);
}

// The room of one line of text.
struct Box {
  double left = 0;
  double middle = 0;
  double width = 0;
};

// Beside the dot, or else above or below it. In a crowd the name is left to the dot's tooltip.
std::string label_in_a_free_place(double x, double y, const std::string& html, std::vector<Box>& taken) {
  constexpr double kLetter = 7;
  constexpr double kLine = 13;
  const double width = kLetter * static_cast<double>(html.size());
  for (const Box& box : {Box{x + 10, y, width}, Box{x - 10 - width, y, width}, Box{x - width / 2, y - kLine - 1, width},
                         Box{x - width / 2, y + kLine + 1, width}}) {
    const auto overlaps = [&](const Box& other) {
      return std::abs(other.middle - box.middle) < kLine && other.left < box.left + width &&
             box.left < other.left + other.width;
    };
    if (box.left < kLeft || box.left + width > kRight || std::ranges::any_of(taken, overlaps)) continue;
    taken.push_back(box);
    return label(box.left + width / 2, box.middle + 4, "middle", html);
  }
  return "";
}

}  // namespace

std::string cost_chart(const Comparison& comparison) {
  const Market& market = comparison.market;
  const bool is_priced =
      std::ranges::any_of(comparison.options, [](const Option& option) { return option.cost > 0.0; });
  const std::vector<Dot> dots = dots_of(comparison, is_priced);
  if (dots.empty()) return "";
  const auto [fastest, slowest] = std::ranges::minmax(dots, {}, &Dot::hours);
  const auto [cheapest, dearest] = std::ranges::minmax(dots, {}, &Dot::cost);
  const double deadline = market.deadline_hours.value_or(fastest.hours);
  const Axis x{std::min(fastest.hours, deadline) / 2, std::max(slowest.hours, deadline) * 2, kLeft, kRight};
  const Axis y{cheapest.cost / 2, dearest.cost * 2, kBottom, kTop};

  std::string svg;
  for (const double tick : y.ticks()) {
    svg += fmt::format(R"(<path class="grid" d="M{} {:.1f}H{}"/>)", kLeft, y(tick), kRight) +
           label(kLeft - 6, y(tick) + 4, "end", roughly(tick));
  }
  for (const double tick : x.ticks()) svg += label(x(tick), kBottom + 17, "middle", roughly(tick));
  const char* per = market.total_tokens ? "" : " for a billion tokens";
  svg += label(kRight, kBottom + 33, "end", fmt::format("hours{}", per)) +
         label(4, kTop - 12, "start", is_priced ? "cost" : fmt::format("device-hours{}", per));
  if (market.deadline_hours) {
    svg += fmt::format(R"(<path class="capacity" d="M{:.1f} {}V{}"/>)", x(deadline), kTop, kBottom) +
           label(x(deadline) + 5, kTop + 10, "start", "deadline");
  }
  std::string labels;
  std::vector<Box> taken;
  taken.reserve(dots.size());
  for (const Dot& dot : dots) taken.push_back({x(dot.hours) - 4, y(dot.cost), 8});
  for (const Dot& dot : dots) {
    const Spread hours = spread_of(dot.hours);
    const Spread cost = spread_of(dot.cost);
    const std::string name = escaped(printable(option_in_words(*dot.option)));
    const double left = x(dot.hours);
    const double top = y(dot.cost);
    svg += fmt::format(R"(<path class="spread" d="M{:.1f} {:.1f}L{:.1f} {:.1f}"/>)", x(hours.low), y(cost.low),
                       x(hours.high), y(cost.high));
    svg += fmt::format(R"(<circle class="{}" cx="{:.1f}" cy="{:.1f}" r="{}"><title>{}</title></circle>)",
                       dot.is_recommended                ? "best"
                       : is_in_time(*dot.option, market) ? "dot"
                                                         : "late",
                       left, top, dot.is_recommended ? 7 : 4, name);
    labels += label_in_a_free_place(left, top, name, taken);
  }
  return fmt::format(R"(<h2>Cost against time</h2>
<svg viewBox="0 0 960 400" role="img" aria-label="Cost against time">{}{}</svg>
<p>Lower is cheaper, and further left is sooner. The green dot is the recommended option, and a line shows the range of an estimate.</p>
)",
                     svg, labels);
}

}  // namespace memplan
