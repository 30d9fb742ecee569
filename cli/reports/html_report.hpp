#pragma once

#include <string>
#include <vector>

#include "planner/plan.hpp"

// Whole pages, which run no script and load nothing.
namespace memplan {

// Every page has this near its start.
inline constexpr std::string_view kPageSignature = "<title>memplan: ";

std::string report_as_html(const Report& report);
std::string plans_as_html(const Planning& planning);
std::string findings_as_html(const Report& report);  // the body of a report's page

}  // namespace memplan
