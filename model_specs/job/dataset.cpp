#include "model_specs/job/dataset.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>

#include "model_specs/job/job.hpp"
#include "support/document.hpp"
#include "support/errors.hpp"
#include "support/text.hpp"
#include "support/text_stream.hpp"

namespace memplan {
namespace {

constexpr std::size_t kLongestLine = 1 << 16;
constexpr Count kLargestSide = 1 << 20;
constexpr Count kMostFrames = 1 << 16;

Count whole(std::optional<double> number, Count most, const char* what) {
  if (!number || *number < 1 || *number > static_cast<double>(most) || *number != std::floor(*number)) {
    throw InputError(fmt::format("write {} as a whole number from 1 to {}", what, most));
  }
  return static_cast<Count>(*number);
}

Count whole(const Json& value, Count most, const char* what) {
  return whole(value.is_number() ? std::optional(value.get<double>()) : std::nullopt, most, what);
}

std::int32_t as_tokens(const Json& value) {
  return static_cast<std::int32_t>(whole(value, kLongestSample, "a length"));
}

void add_pictures(const Json& list, bool are_videos, const PictureSizer& sizer, Patches& patches) {
  const auto is_size = [&](const Json& size) { return size.is_array() && size.size() == (are_videos ? 3 : 2); };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_size)) {
    throw InputError(are_videos ? "write videos as [[width, height, frames], …]"
                                : "write images as [[width, height], …]");
  }
  for (const Json& size : list) {
    const Count width = whole(size[0], kLargestSide, "a width");
    const Count height = whole(size[1], kLargestSide, "a height");
    patches +=
        are_videos ? sizer.video(width, height, whole(size[2], kMostFrames, "the frames")) : sizer.image(width, height);
    if (sizer.tokens_of(patches) > kLongestSample) {
      throw InputError("its pictures are past the limit of a sample's length");
    }
  }
}

void add_object(std::string_view line, Row row, const PictureSizer& sizer, Dataset& dataset) {
  const Json object = Json::parse(line, nullptr, false);
  if (!object.is_object()) throw InputError("not valid JSON; write each sample on a line of its own");
  Split* split = &dataset.train;
  for (const auto& [key, value] : object.items()) {
    if (key == "tokens" || key == "chosen") {
      row.tokens = std::max(row.tokens, as_tokens(value));
    } else if (key == "rejected" || key == "kl") {
      row.other_tokens = std::max(row.other_tokens, as_tokens(value));
    } else if (key == "images" || key == "videos") {
      add_pictures(value, key == "videos", sizer, key == "videos" ? row.frames : row.images);
      dataset.assumed.has_pictures = false;
    } else if (key == "cut" && value.is_boolean()) {
      row.is_cut = value.get<bool>();
    } else if (key == "split" && (value == "train" || value == "eval")) {
      split = value == "eval" ? &dataset.eval : &dataset.train;
    } else {
      throw InputError(fmt::format(R"({:.40} is not understood; the keys are tokens, chosen, rejected, kl, images, )"
                                   R"(videos, cut (true) and split ("eval"))",
                                   key));
    }
  }
  if (row.tokens == 0) throw InputError("it has no length; give tokens, or chosen and rejected");
  if (row.other_tokens == 0) row.other_tokens = row.tokens;
  const Count pictured = sizer.tokens_of(row.images) + sizer.tokens_of(row.frames);
  if (pictured > row.tokens && !row.is_cut) {
    throw InputError(
        fmt::format("its pictures alone take {} tokens; count them in, or write the file again for this "
                    "model and its limit on pixels",
                    pictured));
  }
  split->rows.push_back(row);
}

// Follows the comments that say where in the user's own data the next row is.
class Origins {
 public:
  void read(std::string_view comment, Dataset& dataset) {
    constexpr std::string_view kFile = "# file:";
    constexpr std::string_view kRow = "# row:";
    if (comment.starts_with(kFile)) {
      const std::string name(trimmed(comment.substr(kFile.size())));
      const bool has_room = dataset.files.size() <= std::numeric_limits<std::uint16_t>::max();
      if (has_room && !name.empty() && indices_.try_emplace(name, dataset.files.size()).second) {
        dataset.files.push_back(name);
      }
      file_ = indices_.contains(name) ? indices_.at(name) : 0;
      next_ = 1;
    }
    const double row = comment.starts_with(kRow) ? parse_number(trimmed(comment.substr(kRow.size()))).value_or(0) : 0;
    if (row >= 1 && row <= std::numeric_limits<std::int32_t>::max()) next_ = static_cast<std::uint32_t>(row);
  }

  Row next_row(Count line) {
    return {.file = file_, .number = file_ == 0 ? static_cast<std::uint32_t>(line) : next_++};
  }

 private:
  std::map<std::string, std::uint16_t> indices_;
  std::uint16_t file_ = 0;
  std::uint32_t next_ = 1;
};

void add_line(std::string_view line, Count number, Origins& origins, const PictureSizer& sizer, Dataset& dataset) {
  line = trimmed(line);
  if (line == "# all pictures are listed") dataset.assumed.has_pictures = false;
  if (line == "# all rows are listed") dataset.assumed.is_streamed = false;
  if (constexpr std::string_view kDropped = "# longer rows were dropped: "; line.starts_with(kDropped)) {
    dataset.dropped_above = whole(parse_number(line.substr(kDropped.size())), kLongestSample, "a cutoff");
  }
  if (line.empty() || line.starts_with('#')) return origins.read(line, dataset);
  if (std::ssize(dataset.train.rows) + std::ssize(dataset.eval.rows) == Dataset::kMostRows) {
    throw InputError(fmt::format("past the limit of {} samples", Dataset::kMostRows));
  }
  Row row = origins.next_row(number);
  if (line.starts_with('{')) return add_object(line, row, sizer, dataset);
  row.tokens = row.other_tokens =
      static_cast<std::int32_t>(whole(parse_number(line), kLongestSample, "one sample's length"));
  dataset.train.rows.push_back(row);
}

void assume_the_worst(const PictureSizer& sizer, Dataset& dataset) {
  if (dataset.assumed.is_streamed) {
    dataset.train.rows.push_back({kLongestSample, kLongestSample, true});
  }
  if (!dataset.assumed.has_pictures) return;
  const Patches largest = sizer.image(kLargestSide, kLargestSide);
  const Count patches_per_token = largest.total / sizer.tokens_of(largest);
  for (Split* split : {&dataset.train, &dataset.eval}) {
    for (Row& row : split->rows) {
      const Count patches = row.tokens * patches_per_token;
      row.images = {patches, std::min(patches, largest.total)};
    }
  }
}

void summarize(Split& split) {
  std::map<Count, Count> rows_by_length;
  for (const Row& row : split.rows) {
    const Count tokens = std::max(row.tokens, row.other_tokens);
    ++rows_by_length[row.is_cut ? kLongestSample : tokens];
    if (row.is_cut && (split.shortest_cut == 0 || tokens < split.shortest_cut)) split.shortest_cut = tokens;
    split.most_images.cover(row.images);
    split.most_frames.cover(row.frames);
  }
  for (const auto& [tokens, rows] : rows_by_length) split.lengths.push_back({tokens, rows});
}

}  // namespace

Count Split::longer_than(Count tokens, Count cutoff) const {
  Count found = 0;
  for (const Bin& bin : lengths) found += std::min(bin.tokens, cutoff) > tokens ? bin.rows : 0;
  return found;
}

Count Split::total_tokens(Count cutoff) const {
  Count total = 0;
  for (const Bin& bin : lengths) total += std::min(bin.tokens, cutoff) * bin.rows;
  return total;
}

Count Split::length_that_covers(double share) const {
  Count so_far = 0;
  for (const Bin& bin : lengths) {
    so_far += bin.rows;
    if (static_cast<double>(so_far) >= share * static_cast<double>(rows.size())) return bin.tokens;
  }
  return lengths.back().tokens;
}

std::vector<Row> Split::longest_rows(Count tokens, std::size_t most) const {
  const auto length = [](const Row& row) { return std::max(row.tokens, row.other_tokens); };
  std::vector<Row> found;
  // The row that stands for the rest of a stream is in no file.
  std::ranges::copy_if(rows, std::back_inserter(found),
                       [&](const Row& row) { return length(row) > tokens && row.number > 0; });
  std::ranges::stable_sort(found, std::greater(), length);
  found.resize(std::min(found.size(), most));
  return found;
}

double Split::mean_longest_of(Count batch, Count cutoff) const {
  double mean = 0;
  double all_shorter = 0;
  Count so_far = 0;
  for (const Bin& bin : lengths) {
    so_far += bin.rows;
    const double none_longer = std::pow(static_cast<double>(so_far) / static_cast<double>(rows.size()), batch);
    mean += static_cast<double>(std::min(bin.tokens, cutoff)) * (none_longer - all_shorter);
    all_shorter = none_longer;
  }
  return mean;
}

Dataset read_dataset(std::istream& file, const std::string& source, const PictureSizer& pictures, UnseenData unseen) {
  Dataset dataset{.source = source, .files = {source}, .assumed = unseen};
  Origins origins;
  Count number = 1;
  std::string line;
  char previous = 0;
  try {
    read_as_ascii(file, [&](std::string_view text) {
      for (const char letter : text) {
        if (letter == '\r' || (letter == '\n' && previous != '\r')) {
          add_line(line, number, origins, pictures, dataset);
          line.clear();
          ++number;
        } else if (letter != '\n') {
          line += letter;
        }
        if (line.size() > kLongestLine) throw InputError("past the limit of 64 KiB; write a sample a line");
        previous = letter;
      }
    });
    add_line(line, number, origins, pictures, dataset);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: line {}: {}", source, number, error.what()));
  }
  if (dataset.train.rows.empty()) throw InputError(source + ": no samples; `python -m memplan.lengths` writes them");
  assume_the_worst(pictures, dataset);
  summarize(dataset.train);
  summarize(dataset.eval);
  return dataset;
}

}  // namespace memplan
