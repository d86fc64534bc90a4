// The kernel writes one row of `out` for each thing that it asks of a group, and each thread has a column.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>

namespace cg = cooperative_groups;
using namespace cg;

struct Rows {
  int* next;
  __device__ Rows(int* out) : next(out + this_grid().thread_rank()) {}
  __device__ void add(int value) { *next = value, next += this_grid().size(); }
};

struct Wide {
  double padding[2];
  int value;
};

template <class Group>
__device__ int sum_in_first(const Group& group, volatile int* room, int value) {
  const int rank = group.thread_rank();
  for (int step = group.size() / 2; step > 0; step /= 2) {
    room[rank] = value;
    group.sync();
    if (rank < step) value += room[rank + step];
    sync(group);
  }
  return rank == 0 ? value : 0;
}

// Its name is one of the library's too.
__device__ int reduce(thread_group group, int* room, int value) { return sum_in_first(group, room, value); }

template <class Group>
__device__ void ask_any(const Group& group, int value, Rows& rows) {
  rows.add(group.thread_rank());
  rows.add(group.size());
  rows.add(group.shfl(value, group.size() - 1));
  rows.add(group.any(value > 90));
  rows.add(group.all(value > -90));
  rows.add(cg::reduce(group, value, plus<int>()));
  rows.add(cg::reduce(group, value, less<int>()));
  rows.add(cg::reduce(group, float(value), greater<float>()));
  rows.add(cg::reduce(group, value | 0x55, bit_and<int>()));
  rows.add(cg::reduce(group, value & 0x55, bit_or<int>()));
  rows.add(cg::reduce(group, value, bit_xor<int>()));
  rows.add(inclusive_scan(group, value));
  rows.add(exclusive_scan(group, value));
  rows.add(inclusive_scan(group, value, [](int a, int b) { return max(a, b); }));
}

template <class Group>
__device__ void ask_lanes(const Group& group, int value, Rows& rows) {
  ask_any(group, value, rows);
  rows.add(group.shfl_up(Wide{{}, value}, 3).value);
  rows.add(group.shfl_down(value, 2));
  rows.add(group.ballot(value > 0));
  rows.add(group.match_any(value & 3));
  int is_same;
  const unsigned ranks = group.match_all(int(value > 95), is_same);
  rows.add(is_same ? ranks : 0);
}

template <unsigned Size>
__device__ void ask_tile(thread_block_tile<Size> tile, int value, int* room, Rows& rows) {
  rows.add(tile.meta_group_rank());
  rows.add(tile.meta_group_size());
  if constexpr (Size <= 32) {
    rows.add(reduce(tile, room - tile.thread_rank(), value));
    rows.add(tile.shfl_xor(value, 5));
    ask_lanes(tile, value, rows);
  } else {
    rows.add(sum_in_first(tile, room - tile.thread_rank(), value));
    ask_any(tile, value, rows);
  }
}

enum Question {
  kRanks, kTilesOf8, kTilesOf32, kTilesOf64, kDynamicTiles, kCoalesced, kLabelled, kBinary, kDiverging, kEarlyExit,
  kStuckTile, kStuckWarps, kTwoBarriers, kGridAsGroup, kOddSize, kOverrun
};

__global__ void ask(const int* in, int* out, Question question) {
  __shared__ int shared[128];
  __shared__ block_tile_memory<128> scratch;
  const thread_block block = this_thread_block(scratch);
  const grid_group grid = this_grid();
  const auto warp = tiled_partition<32>(block);
  const auto eight = tiled_partition<8>(warp);
  int value = in[grid.thread_rank()], *room = shared + block.thread_rank();
  Rows rows(out);
  switch (question) {
    case kRanks:
      rows.add(block.thread_rank()), rows.add(block.num_threads()), rows.add(grid.block_rank());
      rows.add(block.thread_index().y), rows.add(block.group_index().y), rows.add(block.dim_threads().x);
      rows.add(grid.num_blocks()), rows.add(grid.dim_blocks().y), rows.add(reduce(block, shared, value));
      break;
    case kTilesOf8: ask_tile<8>(eight, value, room, rows); break;
    case kTilesOf32: ask_tile<32>(warp, value, room, rows); break;
    case kTilesOf64:
      for (int delay = 0; delay < 3 * warp.meta_group_rank(); ++delay) warp.sync();  // or the warps keep step anyway
      ask_tile<64>(tiled_partition<64>(block), value, room, rows);
      break;
    case kDynamicTiles: {
      const thread_group four = tiled_partition(tiled_partition(block, 16), 4);
      rows.add(four.thread_rank()), rows.add(four.size()), rows.add(reduce(four, room - four.thread_rank(), value));
      break;
    }
    case kCoalesced:
      if (value % 3 == 0) ask_lanes(coalesced_threads(), value, rows);
      break;
    case kLabelled: ask_lanes(labeled_partition(warp, value & 3), value, rows); break;
    case kBinary: ask_lanes(binary_partition(eight, value > 0), value, rows); break;
    case kDiverging:
      for (int round = 0; round < eight.meta_group_rank(); ++round) {
        if (eight.meta_group_rank() == 2) eight.sync();
        value = eight.shfl(value, eight.thread_rank() + 1);
      }
      rows.add(value), rows.add(cg::reduce(warp, value, plus<int>()));
      break;
    case kEarlyExit:
      *room = value;
      if (block.thread_rank() % 64 > 40) return;
      tiled_partition<64>(block).sync();
      rows.add(room[40 - int(block.thread_rank() % 64)]);
      break;
    case kStuckTile:
      if (eight.thread_rank() > 0) eight.sync();
      block.sync();
      break;
    case kStuckWarps:
      if (warp.meta_group_rank() > 0) tiled_partition<64>(block).sync();
      block.sync();
      break;
    case kTwoBarriers:
      if (warp.meta_group_rank() > 0) block.sync();
      cg::sync(block);
      break;
    case kGridAsGroup: thread_group(this_grid()).sync(); break;
    case kOddSize: tiled_partition(block, 3); break;
    case kOverrun: reduce(warp, room + 1, value); break;
  }
}
