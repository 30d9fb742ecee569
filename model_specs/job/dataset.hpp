#pragma once

#include <algorithm>
#include <cstdint>
#include <iosfwd>
#include <istream>
#include <string>
#include <vector>

#include "model_specs/job/media.hpp"

namespace memplan {

// One row of the dataset, as the trainer hands it to the collator.
struct Row {
  std::int32_t tokens = 0;
  std::int32_t other_tokens = 0;  // of a pair's rejected side, or KTO's mismatched answer; else as `tokens`
  bool is_cut = false;            // by the cutoff with which the file was written
  std::uint16_t file = 0;         // among the dataset's
  std::uint32_t number = 0;       // in that file, from 1
  Patches images;
  Patches frames;
};

// The rows of one split, with what the planner asks of them again and again.
struct Split {
  struct Bin {
    Count tokens = 0;
    Count rows = 0;
  };

  std::vector<Row> rows;
  std::vector<Bin> lengths;  // of each row's longer side, shortest first; a cut row counts as endless
  Count shortest_cut = 0;    // 0 if none is cut
  Patches most_images;
  Patches most_frames;

  Count longest(Count cutoff) const { return std::min(lengths.back().tokens, cutoff); }
  Count longer_than(Count tokens, Count cutoff) const;
  Count total_tokens(Count cutoff) const;
  Count length_that_covers(double share) const;  // of the rows
  // Up to `most` of the rows that are longer than `tokens`, the longest first.
  std::vector<Row> longest_rows(Count tokens, std::size_t most) const;
  double mean_longest_of(Count batch, Count cutoff) const;  // in a batch that is drawn at random
};

// What a job may get beside what its lengths file shows.
struct UnseenData {
  bool has_pictures = false;  // unless the file lists some, or says that it lists all
  bool is_streamed = false;   // so that later rows may be longer, unless the file says that it has them all
};

// A lengths file: docs/datasets.md gives its form.
struct Dataset {
  static constexpr Count kMostRows = 20'000'000;

  std::string source;
  std::vector<std::string> files;  // that the rows come from; the first is the lengths file itself
  Split train;
  Split eval;               // may be empty
  Count dropped_above = 0;  // The trainer has left out the rows that were longer, unless this is 0.
  UnseenData assumed;       // Each row is then full of pictures; or the rows end with one of any length.
};

Dataset read_dataset(std::istream& file, const std::string& source, const PictureSizer& pictures, UnseenData unseen);

}  // namespace memplan
