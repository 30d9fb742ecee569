#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <set>
#include <vector>

#include "support/units.hpp"

namespace memplan {

using Address = std::int64_t;

// Free blocks in order of size and then address. They are kept in one bin for each power of two, since replaying a step
// does little else than insert and erase.
class FreeList {
 public:
  struct Entry {
    Bytes size;
    Address address;
    std::int32_t id;

    bool operator<(const Entry& other) const {
      return size != other.size ? size < other.size : address < other.address;
    }
  };

  [[gnu::always_inline]] void insert(const Entry entry) {
    const int index = bin_of(entry.size);
    std::vector<Entry>& bin = bins_[index];
    occupied_ |= std::uint64_t{1} << index;
    if (is_in_overflow(entry)) return insert_into_overflow({entry.size, entry.address, entry.id});
    bin.emplace_back();
    std::size_t at = bin.size() - 1;
    for (; at > 0 && bin[at - 1] < entry; --at) bin[at] = bin[at - 1];
    bin[at] = entry;
    if (bin.size() > kLongestBin) spill(index);
  }

  void erase(const Entry& entry) {
    if (is_in_overflow(entry)) return erase_from_overflow(entry);
    const int index = bin_of(entry.size);
    std::vector<Entry>& bin = bins_[index];
    Entry carried = bin.back();
    bin.pop_back();
    for (std::size_t at = bin.size(); carried.id != entry.id;) std::swap(carried, bin[--at]);
    if (!bin.empty()) return;
    if (overflows(index)) return refill(index);
    occupied_ &= ~(std::uint64_t{1} << index);
  }

  // The first that is not before this size and address; null if there is none.
  const Entry* first_from(Bytes size, Address address = 0) const {
    const Entry wanted{size, address, 0};
    const int index = bin_of(size);
    const std::vector<Entry>& bin = bins_[index];
    for (std::size_t at = bin.size(); at-- > 0;) {
      if (!(bin[at] < wanted)) return &bin[at];
    }
    if (const Entry* found = overflows(index) ? first_in_overflow(wanted) : nullptr) return found;
    const std::uint64_t larger = occupied_ & (~std::uint64_t{1} << index);
    return larger == 0 ? nullptr : &bins_[std::countr_zero(larger)].back();
  }

  const Entry* after(const Entry& entry) const { return first_from(entry.size, entry.address + 1); }

  std::vector<Entry> all() const;

 private:
  // A model with many experts leaves thousands of blocks of one size. All but the first few of a bin go into a tree.
  static constexpr std::size_t kLongestBin = 32;

  static int bin_of(Bytes size) { return 63 - std::countl_zero(static_cast<std::uint64_t>(size)); }
  bool overflows(int index) const { return (overflowing_ >> index & 1) != 0; }
  bool is_in_overflow(const Entry& entry) const {
    const int index = bin_of(entry.size);
    return overflows(index) && bins_[index].front() < entry;
  }

  void insert_into_overflow(const Entry& entry);
  void erase_from_overflow(const Entry& entry);
  const Entry* first_in_overflow(const Entry& wanted) const;
  void spill(int index);
  void refill(int index);

  std::array<std::vector<Entry>, 64> bins_;  // each with its best fit last
  std::array<std::set<Entry>, 64> overflow_;
  std::uint64_t occupied_ = 0;
  std::uint64_t overflowing_ = 0;
};

}  // namespace memplan
