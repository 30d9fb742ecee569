#include "trainers/common/lengths.hpp"

#include <fmt/format.h>

namespace memplan {

std::shared_ptr<const Dataset> read_lengths(const Request& request, const PictureSizer& pictures, UnseenData unseen,
                                            const Host& host) {
  if (request.lengths.empty()) return nullptr;
  if (request.tokens || request.media.asks_for_pictures()) {
    throw InputError("--lengths: it gives each sample's size, so leave out --tokens and the options for pictures");
  }

  unseen.has_pictures &= !request.media.images;
  return std::make_shared<const Dataset>(
      read_dataset(*open_file(host, request.lengths), request.lengths, pictures, unseen));
}

void apply_dataset(const Sources& sources, const OwnSampling& sampling, Scenario& scenario) {
  if (!sources.data) return;
  scenario.data = sources.data;
  const Dataset& data = *scenario.data;
  const Job& job = scenario.job;
  if (job.is<Chat>()) throw InputError("--lengths: a chat has no dataset; use --tokens");
  if (data.dropped_above > 0 && data.dropped_above < job.cutoff && !job.packs) {
    scenario.warnings.push_back(
        {"lengths_cut",
         fmt::format("{} lacks the samples of more than {} tokens, so every sample is taken to fill {}; write it again",
                     data.source, data.dropped_above, scenario.key_of(Setting::cutoff))});
    scenario.data.reset();
    return;
  }
  scenario.schedule = read_schedule(sources, sampling);
  if (job.megatron() || job.ranks_per_batch() > 1) scenario.schedule.hides_order = "model parallelism";
  Patches images = data.train.most_images;
  Patches frames = data.train.most_frames;
  images.cover(data.eval.most_images);
  frames.cover(data.eval.most_frames);
  scenario.media = {
      images.as_pictures(), frames.as_pictures(), scenario.media.dummy, true, false, scenario.media.dummy_takes_tokens};

  const auto warn = [&](const char* id, const std::string& text) {
    scenario.warnings.push_back({id, data.source + text});
  };
  if (job.packs && !job.megatron() && data.train.lengths.front().tokens < job.cutoff - 1) {
    warn("lengths_not_packed", " was not written for this packing, so each line is taken for a full row");
  } else if (data.train.shortest_cut > 0 && data.train.shortest_cut < job.cutoff - 1) {
    warn("lengths_cut",
         fmt::format(" was cut at {} tokens, so the samples that were cut are taken to fill {}; write it again",
                     data.train.shortest_cut, scenario.key_of(Setting::cutoff)));
  }
  if (job.eval_batch && data.eval.rows.empty() && scenario.longest_sample() < job.cutoff) {
    warn("eval_lengths_assumed",
         " has no evaluation samples, so they are taken to fill " + scenario.key_of(Setting::cutoff));
  }
  if (data.assumed.is_streamed) {
    warn("streamed_lengths_assumed", " may have only the start of the stream, so a later sample is taken to fill " +
                                         scenario.key_of(Setting::cutoff));
  }
  if (data.assumed.has_pictures) {
    warn("pictures_assumed",
         " lists no pictures, so each sample is taken to be full of them; --images 0 says that there are none");
  }
}

}  // namespace memplan
