// <cooperative_groups.h>: the grid, the block, tiles, and groups of any lanes of a warp.
#pragma once

#include "intrinsics.h"
#include "warps.h"

// messages.py finds a refusal by its first words.
#define FULLTILT_NO_GRID_BARRIER                                                                               \
  "the CPU does not run a grid-wide sync, since a block may only start when another has ended. A GPU needs a " \
  "cooperative launch for it, which Kernel does not make. Split the kernel in two at this point"

namespace fulltilt {

static inline unsigned threads_in_block() { return blockDim.x * blockDim.y * blockDim.z; }
constexpr unsigned first_lanes(unsigned count) { return count >= kWarpSize ? ~0u : (1u << count) - 1; }
constexpr bool is_power_of_two(unsigned number) { return number != 0 && (number & (number - 1)) == 0; }

FULLTILT_UNCHECKED static inline void wait_for_tile(unsigned size, const char* file, int line) {
  Thread* self = block->current;
  switch_threads(self, block->wait_for_tile(size, {file, line}));
}

// Unlike a warp, a group shuffles structs too.
template <class T>
static T value_of_lane(unsigned mask, T value, unsigned source, const char* file, int line) {
  static_assert(std::is_trivially_copyable_v<T>, "a group can only exchange values that are trivially copyable");
  uint64_t words[(sizeof(T) + 7) / 8] = {};
  __builtin_memcpy(words, &value, sizeof value);
  for (uint64_t& word : words) word = wait_for_warp(WarpOperation::kShuffle, mask, word, source, file, line);
  __builtin_memcpy(&value, words, sizeof value);
  return value;
}

// In a tile of several warps, each warp may give one value. Every thread gets what `read` makes of them.
template <class T, class Read>
static auto across_warps(unsigned size, bool gives, T value, Read read, const char* file, int line) {
  static_assert(sizeof(T) <= 8, "as on a GPU, a tile of more than 32 threads exchanges values of at most 8 bytes");
  alignas(T) FULLTILT_PER_CORE char room[kMostThreads / kWarpSize * sizeof(T)];
  T* const values = reinterpret_cast<T*>(room);
  if (gives) values[rank_in_block() / kWarpSize] = value;
  wait_for_tile(size, file, line);
  const auto result = read(values + (rank_in_block() & -size) / kWarpSize);
  wait_for_tile(size, file, line);
  return result;
}

// Some lanes of the caller's warp, ranked from the lowest.
struct Lanes {
  unsigned mask;

  unsigned count() const { return __popc(mask); }
  unsigned own_rank() const { return __popc(mask & first_lanes(lane())); }
  unsigned lane_at(unsigned rank) const { return __builtin_ctz(from_rank(rank)); }

  unsigned from_rank(unsigned rank) const {
    unsigned rest = mask;
    for (; rank > 0 && rest != 0; --rank) rest &= rest - 1;
    return rest;
  }

  // From a bit for each lane to a bit for each rank.
  unsigned by_rank(unsigned lanes) const {
    unsigned ranks = 0, rank = 0;
    for (unsigned rest = mask; rest != 0; rest &= rest - 1) ranks |= (lanes >> __builtin_ctz(rest) & 1) << rank++;
    return ranks;
  }
};

}  // namespace fulltilt

namespace cooperative_groups {

class coalesced_group;

// Any group, as a device function may take it. The classes below hide its members with faster ones.
class thread_group {
 public:
  unsigned long long size() const { return size_; }
  unsigned long long num_threads() const { return size_; }
  unsigned long long thread_rank() const { return rank_; }

  void sync(FULLTILT_CALLER) const {
    if (extent_ == kLanes) return __syncwarp(mask_, file, line);
    if (extent_ == kWarps) return fulltilt::wait_for_tile(size_, file, line);
    if (extent_ == kBlock) return __syncthreads(file, line);
    fulltilt::fail(file, line, "synchronised the grid, and " FULLTILT_NO_GRID_BARRIER);
  }

 protected:
  enum Extent { kLanes, kWarps, kBlock, kGrid };

  thread_group(Extent extent, unsigned long long size, unsigned long long rank, unsigned mask = ~0u)
      : extent_(extent), mask_(mask), size_(size), rank_(rank) {}

  Extent extent_;
  unsigned mask_;  // its lanes in the caller's warp
  unsigned long long size_, rank_;

  friend class coalesced_group;
};

class grid_group : public thread_group {
 public:
  grid_group() : thread_group(kGrid, size(), thread_rank()) {}

  static bool is_valid() { return false; }  // it tells whether the grid can synchronise
  static dim3 dim_blocks() { return {gridDim.x, gridDim.y, gridDim.z}; }
  static dim3 group_dim() { return dim_blocks(); }
  static dim3 dim_threads() { return {gridDim.x * blockDim.x, gridDim.y * blockDim.y, gridDim.z * blockDim.z}; }
  static dim3 block_index() { return {blockIdx.x, blockIdx.y, blockIdx.z}; }
  static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
  static unsigned long long block_rank() {
    return blockIdx.x + gridDim.x * (blockIdx.y + 1ull * gridDim.y * blockIdx.z);
  }
  static unsigned long long size() { return num_blocks() * fulltilt::threads_in_block(); }
  static unsigned long long num_threads() { return size(); }

  static unsigned long long thread_rank() {
    return block_rank() * fulltilt::threads_in_block() + fulltilt::rank_in_block();
  }

  static dim3 thread_index() {
    return {blockIdx.x * blockDim.x + threadIdx.x, blockIdx.y * blockDim.y + threadIdx.y,
            blockIdx.z * blockDim.z + threadIdx.z};
  }

  // They are templates so that only a kernel which calls them is refused.
  template <bool is_supported = false>
  void sync(const char* = nullptr, int = 0) const {
    static_assert(is_supported, FULLTILT_NO_GRID_BARRIER);
  }

  template <bool is_supported = false>
  int barrier_arrive() const {
    static_assert(is_supported, FULLTILT_NO_GRID_BARRIER);
    return 0;
  }
};

class thread_block : public thread_group {
 public:
  thread_block() : thread_group(kBlock, size(), thread_rank()) {}

  static void sync(FULLTILT_CALLER) { __syncthreads(file, line); }
  static unsigned size() { return fulltilt::threads_in_block(); }
  static unsigned num_threads() { return size(); }
  static unsigned thread_rank() { return fulltilt::rank_in_block(); }
  static dim3 thread_index() { return {threadIdx.x, threadIdx.y, threadIdx.z}; }
  static dim3 group_index() { return {blockIdx.x, blockIdx.y, blockIdx.z}; }
  static dim3 dim_threads() { return {blockDim.x, blockDim.y, blockDim.z}; }
  static dim3 group_dim() { return dim_threads(); }
};

class coalesced_group : public thread_group {
 public:
  explicit coalesced_group(fulltilt::Lanes lanes, unsigned meta_rank = 0, unsigned meta_size = 1)
      : thread_group(kLanes, lanes.count(), lanes.own_rank(), lanes.mask),
        meta_rank_(meta_rank),
        meta_size_(meta_size) {}

  unsigned size() const { return size_; }
  unsigned num_threads() const { return size_; }
  unsigned thread_rank() const { return rank_; }
  unsigned meta_group_rank() const { return meta_rank_; }
  unsigned meta_group_size() const { return meta_size_; }

  template <class T>
  T shfl(T value, unsigned rank, FULLTILT_CALLER) const {
    return fulltilt::value_of_lane(mask_, value, lanes().lane_at(rank % size()), file, line);
  }

  template <class T>
  T shfl_up(T value, unsigned delta, FULLTILT_CALLER) const {
    return shfl(value, delta <= rank_ ? rank_ - delta : rank_, file, line);
  }

  template <class T>
  T shfl_down(T value, unsigned delta, FULLTILT_CALLER) const {
    return shfl(value, rank_ + delta < size_ ? rank_ + delta : rank_, file, line);
  }

  int any(int vote, FULLTILT_CALLER) const { return __any_sync(mask_, vote, file, line); }
  int all(int vote, FULLTILT_CALLER) const { return __all_sync(mask_, vote, file, line); }
  unsigned ballot(int vote, FULLTILT_CALLER) const { return lanes().by_rank(__ballot_sync(mask_, vote, file, line)); }

  template <class T>
  unsigned match_any(T value, FULLTILT_CALLER) const {
    return lanes().by_rank(__match_any_sync(mask_, value, file, line));
  }

  template <class T>
  unsigned match_all(T value, int& is_same, FULLTILT_CALLER) const {
    const unsigned ranks = match_any(value, file, line);
    is_same = ranks == fulltilt::first_lanes(size());
    return is_same ? ranks : 0;
  }

  // The caller's tile, when `parent` is cut by rank.
  static coalesced_group tile_of(const thread_group& parent, unsigned size, const char* file, int line) {
    if (parent.extent_ == kGrid || !fulltilt::is_power_of_two(size) || size > warpSize) {
      fulltilt::fail(file, line,
                     "called tiled_partition, which needs a block or a part of one, and a size of 1, 2, 4, "
                     "8, 16 or 32");
    }
    const unsigned in_warp = fulltilt::threads_in_block() - (fulltilt::rank_in_block() - fulltilt::lane());
    const fulltilt::Lanes whole{parent.mask_ & fulltilt::first_lanes(in_warp)};
    const unsigned first = whole.own_rank() & -size;
    return coalesced_group(fulltilt::Lanes{whole.from_rank(first) & ~whole.from_rank(first + size)},
                           parent.rank_ / size, (parent.size_ + size - 1) / size);
  }

  // The lanes of `parent` that have the caller's label.
  static fulltilt::Lanes with_label(const thread_group& parent, uint64_t label, const char* file, int line) {
    if (parent.extent_ != kLanes) fulltilt::fail(file, line, "partitioned a group that is larger than a warp by value");
    return {__match_any_sync(parent.mask_, label, file, line)};
  }

  // The parts are ranked by their first lanes.
  static coalesced_group part_of(const thread_group& parent, uint64_t label, const char* file, int line) {
    const fulltilt::Lanes part = with_label(parent, label, file, line);
    const unsigned leaders = __ballot_sync(parent.mask_, part.own_rank() == 0, file, line);
    return coalesced_group(part, __popc(leaders & fulltilt::first_lanes(part.lane_at(0))), __popc(leaders));
  }

 private:
  fulltilt::Lanes lanes() const { return {mask_}; }

  unsigned meta_rank_, meta_size_;
};

template <unsigned Size, class Parent = void>
class thread_block_tile : public thread_block_tile<Size> {
 public:
  using thread_block_tile<Size>::thread_block_tile;
};

template <unsigned Size>
class thread_block_tile<Size, void> : public thread_group {
  static_assert(fulltilt::is_power_of_two(Size) && Size <= fulltilt::kMostThreads,
                "the size of a tile must be a power of two, and fit in a block");
  static constexpr bool kInOneWarp = Size <= warpSize;

 public:
  thread_block_tile(unsigned meta_rank, unsigned meta_size)
      : thread_group(kInOneWarp ? kLanes : kWarps, Size, thread_rank(), mask()),
        meta_rank_(meta_rank),
        meta_size_(meta_size) {}

  static constexpr unsigned size() { return Size; }
  static constexpr unsigned num_threads() { return Size; }
  static unsigned thread_rank() { return fulltilt::rank_in_block() % Size; }
  unsigned meta_group_rank() const { return meta_rank_; }
  unsigned meta_group_size() const { return meta_size_; }

  static void sync(FULLTILT_CALLER) {
    kInOneWarp ? __syncwarp(mask(), file, line) : fulltilt::wait_for_tile(Size, file, line);
  }

  template <class T>
  T shfl(T value, unsigned rank, FULLTILT_CALLER) const {
    rank %= Size;
    if constexpr (kInOneWarp) {
      return fulltilt::value_of_lane(mask(), value, first_lane() + rank, file, line);
    } else {
      const auto read = [=](const T* values) { return values[rank / warpSize]; };
      return fulltilt::across_warps(Size, thread_rank() == rank, value, read, file, line);
    }
  }

  template <class T>
  T shfl_up(T value, unsigned delta, FULLTILT_CALLER) const {
    return shfl_or_keep(value, thread_rank() - delta % warpSize, file, line);
  }

  template <class T>
  T shfl_down(T value, unsigned delta, FULLTILT_CALLER) const {
    return shfl_or_keep(value, thread_rank() + delta % warpSize, file, line);
  }

  template <class T>
  T shfl_xor(T value, unsigned flips, FULLTILT_CALLER) const {
    return shfl_or_keep(value, thread_rank() ^ flips % warpSize, file, line);
  }

  int any(int vote, FULLTILT_CALLER) const {
    const int in_warp = __any_sync(mask(), vote, file, line);
    if constexpr (kInOneWarp) return in_warp;
    const auto read = [](const int* votes) {
      int found = 0;
      for (unsigned warp = 0; warp < Size / warpSize; ++warp) found |= votes[warp];
      return found;
    };
    return fulltilt::across_warps(Size, true, in_warp, read, file, line);
  }

  int all(int vote, FULLTILT_CALLER) const { return !any(!vote, file, line); }

  unsigned ballot(int vote, FULLTILT_CALLER) const {
    static_assert(kInOneWarp, "ballot needs a tile of at most 32 threads");
    return __ballot_sync(mask(), vote, file, line) >> first_lane();
  }

  template <class T>
  unsigned match_any(T value, FULLTILT_CALLER) const {
    static_assert(kInOneWarp, "match_any and match_all need a tile of at most 32 threads");
    return __match_any_sync(mask(), value, file, line) >> first_lane();
  }

  template <class T>
  unsigned match_all(T value, int& is_same, FULLTILT_CALLER) const {
    const unsigned ranks = match_any(value, file, line);
    is_same = ranks == fulltilt::first_lanes(Size);
    return is_same ? ranks : 0;
  }

 private:
  static unsigned first_lane() { return fulltilt::lane() & -Size; }
  static unsigned mask() { return fulltilt::first_lanes(Size) << first_lane(); }

  template <class T>
  T shfl_or_keep(T value, unsigned rank, const char* file, int line) const {
    static_assert(kInOneWarp, "shfl_up, shfl_down and shfl_xor need a tile of at most 32 threads");
    return shfl(value, rank < Size ? rank : thread_rank(), file, line);
  }

  unsigned meta_rank_, meta_size_;
};

// A GPU may need this room for tiles of several warps.
template <size_t = 0, size_t = 0>
struct block_tile_memory {};

static inline grid_group this_grid() { return {}; }
static inline thread_block this_thread_block() { return {}; }
static inline thread_block_tile<1> this_thread() { return {fulltilt::rank_in_block(), fulltilt::threads_in_block()}; }
static inline coalesced_group coalesced_threads(FULLTILT_CALLER) {
  return coalesced_group(fulltilt::Lanes{__activemask(file, line)});
}

template <size_t first, size_t second>
thread_block this_thread_block(block_tile_memory<first, second>&) {
  return {};
}

template <unsigned Size>
thread_block_tile<Size, thread_block> tiled_partition(const thread_block& parent, FULLTILT_CALLER) {
  if (Size > warpSize && parent.size() % Size != 0) {
    fulltilt::fail(file, line, "cut its block into tiles of several warps, and their size does not divide the block's");
  }
  return {parent.thread_rank() / Size, (parent.size() + Size - 1) / Size};
}

template <unsigned Size, unsigned ParentSize, class Grandparent>
thread_block_tile<Size, thread_block_tile<ParentSize, Grandparent>> tiled_partition(
    const thread_block_tile<ParentSize, Grandparent>& parent) {
  static_assert(Size <= ParentSize, "a tile cannot be larger than the tile that it is cut from");
  return {parent.thread_rank() / Size, ParentSize / Size};
}

static inline coalesced_group tiled_partition(const thread_group& parent, unsigned size, FULLTILT_CALLER) {
  return coalesced_group::tile_of(parent, size, file, line);
}

template <class Label>
coalesced_group labeled_partition(const thread_group& parent, Label label, FULLTILT_CALLER) {
  return coalesced_group::part_of(parent, uint64_t(label), file, line);
}

static inline coalesced_group binary_partition(const thread_group& parent, bool side, FULLTILT_CALLER) {
  const fulltilt::Lanes part = coalesced_group::with_label(parent, side, file, line);
  return part.count() == parent.size() ? coalesced_group(part) : coalesced_group(part, side, 2);
}

template <class Group>
auto sync(const Group& group, FULLTILT_CALLER) -> decltype(group.sync(file, line)) {
  group.sync(file, line);
}

template <class Group>
auto thread_rank(const Group& group) -> decltype(group.thread_rank()) {
  return group.thread_rank();
}

template <class Group>
auto group_size(const Group& group) -> decltype(group.size()) {
  return group.size();
}

// Where CUDA 11 kept tiles of several warps.
namespace experimental {
using cooperative_groups::block_tile_memory;
using cooperative_groups::this_thread_block;
using cooperative_groups::tiled_partition;
}  // namespace experimental

}  // namespace cooperative_groups
