#include "runtime/arena.h"

#include <map>
#include <mutex>
#include <new>
#include <vector>

#include "runtime/platform.h"
#include "runtime/range.h"

namespace fulltilt {
namespace {

constexpr Index kRegionBytes = Index{1} << 30;
constexpr Index kPage = 4096, kCacheLine = 64;
// Memory that this many allocations in a row have not needed goes back to the system.
constexpr Index kAllocationsPerTrim = 8192;

// First fit keeps blocks at low addresses, so the pages ever touched stay close to the most ever in use.
class Region {
 public:
  Region(std::byte* start, Index size) : start_(start), size_(size), gaps_{{0, size}} {}

  bool holds(const std::byte* block) const { return start_ <= block && block < start_ + size_; }
  Index resident() const { return touched_; }

  std::byte* take(Index bytes) {
    const auto gap = std::ranges::find_if(gaps_, [&](const auto& gap) { return gap.second >= bytes; });
    if (gap == gaps_.end()) return nullptr;
    const auto [offset, size] = *gap;
    if (const Index end = round_up(offset + bytes, kHugePage); end > committed_) {
      if (!commit_pages(start_ + committed_, end - committed_)) throw std::bad_alloc();
      committed_ = end;
    }
    taken_.emplace(offset, bytes);
    if (size > bytes) gaps_.emplace(offset + bytes, size - bytes);
    gaps_.erase(gap);
    needed_ = std::max(needed_, offset + bytes);
    touched_ = std::max(touched_, needed_);
    return start_ + offset;
  }

  void give_back(std::byte* block) {
    auto gap = gaps_.insert(taken_.extract(block - start_)).position;
    merge_with_next(gap);
    if (gap != gaps_.begin()) merge_with_next(std::prev(gap));
  }

  // Discards the free pages above all that was allocated since the last trim.
  void trim() {
    for (const auto& [offset, size] : gaps_) {
      const Index begin = round_up(std::max(offset, needed_), kHugePage);
      const Index end = std::min(offset + size, round_up(touched_, kHugePage)) / kHugePage * kHugePage;
      if (begin < end) discard_pages(start_ + begin, end - begin);
    }
    touched_ = std::max(needed_, taken_.empty() ? 0 : taken_.rbegin()->first + taken_.rbegin()->second);
    needed_ = 0;
  }

 private:
  using Blocks = std::map<Index, Index>;  // offset to size

  void merge_with_next(Blocks::iterator gap) {
    const auto next = std::next(gap);
    if (next == gaps_.end() || gap->first + gap->second != next->first) return;
    gap->second += next->second;
    gaps_.erase(next);
  }

  std::byte* start_;
  Index size_, committed_ = 0, touched_ = 0, needed_ = 0;
  Blocks gaps_, taken_;
};

struct Arena {
  std::mutex lock;
  std::vector<Region> regions;
  Index allocations = 0;

  void trim() {
    for (Region& region : regions) region.trim();
  }

  Region& grow(Index bytes) {
    // Twice, to discard all that is free: the old regions' gaps have just proved too small.
    trim();
    trim();
    const Index least = round_up(bytes, kHugePage);
    for (const Index size : {std::max(least, kRegionBytes), least}) {
      if (std::byte* start = reserve_pages(size)) return regions.emplace_back(start, size);
    }
    throw std::bad_alloc();
  }
};

// Never destroyed, since tensors may be freed while the process exits.
Arena& arena() {
  static Arena* const instance = new Arena;
  return *instance;
}

}  // namespace

void* arena_allocate(std::size_t bytes) {
  // A few spare lines keep tensors of equal size from mapping, element by element, to the same cache set.
  const Index size = round_up(bytes, kPage) + 5 * kCacheLine;
  Arena& self = arena();
  const std::lock_guard guard(self.lock);
  if (++self.allocations % kAllocationsPerTrim == 0) self.trim();
  for (Region& region : self.regions) {
    if (std::byte* block = region.take(size)) return block;
  }
  return self.grow(size).take(size);
}

void arena_free(void* block) noexcept {
  auto* start = static_cast<std::byte*>(block);
  const std::lock_guard guard(arena().lock);
  std::ranges::find_if(arena().regions, [&](const Region& region) { return region.holds(start); })->give_back(start);
}

bool is_in_arena(const void* address) {
  const std::lock_guard guard(arena().lock);
  const auto* place = static_cast<const std::byte*>(address);
  return std::ranges::any_of(arena().regions, [&](const Region& region) { return region.holds(place); });
}

std::size_t arena_resident_bytes() {
  const std::lock_guard guard(arena().lock);
  std::size_t total = 0;
  for (const Region& region : arena().regions) total += region.resident();
  return total;
}

}  // namespace fulltilt
