#pragma once

#include <string>

#include "simulator/tensors/recording.hpp"

namespace memplan {

// The parts that every page is made of.

std::string escaped(const std::string& text);
std::string page(const std::string& title, const std::string& body);
std::string cell(const std::string& text);
std::string number(const std::string& text);  // a cell of figures
std::string swatch(Role role);
std::string legend();  // of all roles

}  // namespace memplan
