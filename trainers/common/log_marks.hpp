#pragma once

#include <vector>

#include "model_specs/job/log_mark.hpp"
#include "trainers/common/data.hpp"

namespace memplan {

inline std::vector<LogMark> log_marks() {
  const Table table = trainers_table("log_marks.tsv");
  std::vector<LogMark> marks;
  marks.reserve(table.size());
  for (std::size_t row = 0; row < table.size(); ++row) {
    marks.push_back({table.cell(row, "text"), table.cell(row, "trainer"), table.cell(row, "command"),
                     table.cell(row, "version_of")});
  }
  return marks;
}

}  // namespace memplan
