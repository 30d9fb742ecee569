#include "simulator/allocator/free_list.hpp"

#include <algorithm>
#include <iterator>

namespace memplan {

std::vector<FreeList::Entry> FreeList::all() const {
  std::vector<Entry> entries;
  for (std::size_t index = 0; index < bins_.size(); ++index) {
    entries.insert(entries.end(), bins_[index].rbegin(), bins_[index].rend());
    entries.insert(entries.end(), overflow_[index].begin(), overflow_[index].end());
  }
  return entries;
}

// New segments lie above the old, so most entries go last.
void FreeList::insert_into_overflow(const Entry& entry) {
  std::set<Entry>& rest = overflow_[bin_of(entry.size)];
  rest.insert(rest.end(), entry);
}

void FreeList::erase_from_overflow(const Entry& entry) {
  const int index = bin_of(entry.size);
  overflow_[index].erase(entry);
  if (overflow_[index].empty()) overflowing_ &= ~(std::uint64_t{1} << index);
}

const FreeList::Entry* FreeList::first_in_overflow(const Entry& wanted) const {
  const std::set<Entry>& rest = overflow_[bin_of(wanted.size)];
  const auto found = rest.lower_bound(wanted);
  return found == rest.end() ? nullptr : &*found;
}

void FreeList::spill(int index) {
  std::vector<Entry>& bin = bins_[index];
  const auto kept = bin.end() - kLongestBin / 2;
  for (auto entry = bin.begin(); entry != kept; ++entry) overflow_[index].insert(overflow_[index].begin(), *entry);
  bin.erase(bin.begin(), kept);
  overflowing_ |= std::uint64_t{1} << index;
}

void FreeList::refill(int index) {
  std::set<Entry>& rest = overflow_[index];
  const auto end = std::next(rest.begin(), static_cast<std::ptrdiff_t>(std::min(rest.size(), kLongestBin / 2)));
  bins_[index].assign(std::make_reverse_iterator(end), rest.rend());
  rest.erase(rest.begin(), end);
  if (rest.empty()) overflowing_ &= ~(std::uint64_t{1} << index);
}

}  // namespace memplan
