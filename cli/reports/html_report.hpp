#pragma once

#include <string>
#include <vector>

#include "planner/compare.hpp"

// Whole pages, which run no script and load nothing.
namespace memplan {

// Every page has this near its start.
inline constexpr std::string_view kPageSignature = "<title>memplan: ";

std::string report_as_html(const Report& report);
std::string plans_as_html(const Planning& planning);
std::string options_as_html(const Comparison& comparison);

}  // namespace memplan
