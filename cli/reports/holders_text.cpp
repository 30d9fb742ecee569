#include "cli/reports/holders_text.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include "cli/reports/words.hpp"
#include "support/text.hpp"

namespace memplan {
namespace {

constexpr std::size_t kHoldersShown = 5;
constexpr Bytes kSmallestHolderShown = kGiB / 20;  // less would be printed as 0.0 GiB
constexpr std::size_t kIndent = 16;
constexpr std::size_t kLineWidth = 100;

// Breaks the lines between words, but never inside a shape.
std::string wrapped(const std::string& sentences) {
  std::vector<std::string> lines = {""};
  std::string word;
  for (const std::string& piece : split(sentences, ' ')) {
    word += (word.empty() ? "" : " ") + piece;
    if (word.find('[') != std::string::npos && word.find(']') == std::string::npos) continue;
    if (!lines.back().empty() && kIndent + lines.back().size() + 1 + word.size() > kLineWidth) lines.emplace_back();
    lines.back() += (lines.back().empty() ? "" : " ") + std::exchange(word, {});
  }
  std::string text;
  for (const std::string& words : lines) text += line("{:{}}{}", "", kIndent, words);
  return text;
}

}  // namespace

std::string holders_as_text(const std::vector<PeakHolder>& holders) {
  if (holders.empty()) return "";
  std::string text = line("What holds the memory at the peak:");
  for (const PeakHolder& holder : std::span(holders).first(std::min(holders.size(), kHoldersShown))) {
    if (holder.bytes < kSmallestHolderShown && &holder != &holders.front()) break;
    text += line("  {:>10}  {}", gib(holder.bytes), holder.name) + wrapped(holder.why);
  }
  return text + '\n';
}

}  // namespace memplan
