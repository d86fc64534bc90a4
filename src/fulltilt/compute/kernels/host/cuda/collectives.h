// <cooperative_groups/reduce.h> and <cooperative_groups/scan.h>.
#pragma once

#include "groups.h"

namespace fulltilt {

// As CUDA does, these combine in a tree, so that within a warp a sum of floats is rounded at the same points.
template <class Group, class T, class Operation>
T scan_in_warp(const Group& group, T value, Operation& operation, const char* file, int line) {
  for (unsigned distance = 1; distance < group.size(); distance *= 2) {
    const T earlier = group.shfl_up(value, distance, file, line);
    if (group.thread_rank() >= distance) value = operation(value, earlier);
  }
  return value;
}

template <class Tile, class T, class Operation>
T reduce_in_warp(const Tile& tile, T value, Operation& operation, const char* file, int line) {
  for (unsigned flips = tile.size() / 2; flips > 0; flips /= 2) {
    value = operation(value, tile.shfl_xor(value, flips, file, line));
  }
  return value;
}

template <class T, class Operation>
T fold(const T* values, unsigned count, Operation& operation) {
  T total = values[0];
  for (unsigned i = 1; i < count; ++i) total = operation(total, values[i]);
  return total;
}

template <bool is_inclusive, class Group, class T, class Operation>
T scan(const Group& group, T value, Operation& operation, const char* file, int line) {
  value = scan_in_warp(group, value, operation, file, line);
  if (is_inclusive) return value;
  value = group.shfl_up(value, 1, file, line);
  return group.thread_rank() == 0 ? T{} : value;
}

template <bool is_inclusive, unsigned Size, class T, class Operation>
T scan_warps(T value, Operation& operation, const char* file, int line) {
  const cooperative_groups::thread_block_tile<kWarpSize> warp(0, 1);
  const unsigned earlier_warps = rank_in_block() % Size / kWarpSize;
  const T inclusive = scan_in_warp(warp, value, operation, file, line);
  const T own = is_inclusive ? inclusive : warp.shfl_up(inclusive, 1, file, line);
  const bool has_own = is_inclusive || lane() > 0;
  const auto read = [&](const T* totals) -> T {
    if (earlier_warps == 0) return has_own ? own : T{};
    const T earlier = fold(totals, earlier_warps, operation);
    return has_own ? T(operation(own, earlier)) : earlier;
  };
  return across_warps(Size, lane() == kWarpSize - 1, inclusive, read, file, line);
}

}  // namespace fulltilt

namespace cooperative_groups {

#define FULLTILT_OPERATION(name, result)            \
  template <class T>                                \
  struct name {                                     \
    T operator()(T a, T b) const { return result; } \
  };

FULLTILT_OPERATION(plus, a + b)
FULLTILT_OPERATION(less, b < a ? b : a)
FULLTILT_OPERATION(greater, a < b ? b : a)
FULLTILT_OPERATION(bit_and, (a & b))
FULLTILT_OPERATION(bit_or, a | b)
FULLTILT_OPERATION(bit_xor, a ^ b)

template <unsigned Size, class T, class Operation>
auto reduce(const thread_block_tile<Size>& tile, T value, Operation operation, FULLTILT_CALLER)
    -> std::decay_t<decltype(operation(value, value))> {
  if constexpr (Size <= warpSize) {
    return fulltilt::reduce_in_warp(tile, value, operation, file, line);
  } else {
    value = fulltilt::reduce_in_warp(thread_block_tile<warpSize>(0, 1), value, operation, file, line);
    const auto read = [&](const T* totals) { return fulltilt::fold(totals, Size / warpSize, operation); };
    return fulltilt::across_warps(Size, fulltilt::lane() == 0, value, read, file, line);
  }
}

template <class T, class Operation>
auto reduce(const coalesced_group& group, T value, Operation operation, FULLTILT_CALLER)
    -> std::decay_t<decltype(operation(value, value))> {
  if (group.size() == warpSize) return reduce(thread_block_tile<warpSize>(0, 1), value, operation, file, line);
  return group.shfl(fulltilt::scan_in_warp(group, value, operation, file, line), group.size() - 1, file, line);
}

#define FULLTILT_SCAN(name, is_inclusive)                                                            \
  template <unsigned Size, class T, class Operation = plus<T>>                                       \
  auto name(const thread_block_tile<Size>& tile, T value, Operation operation = {}, FULLTILT_CALLER) \
      -> std::decay_t<decltype(operation(value, value))> {                                           \
    if constexpr (Size <= warpSize) {                                                                \
      return fulltilt::scan<is_inclusive>(tile, value, operation, file, line);                       \
    } else {                                                                                         \
      return fulltilt::scan_warps<is_inclusive, Size>(value, operation, file, line);                 \
    }                                                                                                \
  }                                                                                                  \
  template <class T, class Operation = plus<T>>                                                      \
  auto name(const coalesced_group& group, T value, Operation operation = {}, FULLTILT_CALLER)        \
      -> std::decay_t<decltype(operation(value, value))> {                                           \
    return fulltilt::scan<is_inclusive>(group, value, operation, file, line);                        \
  }

FULLTILT_SCAN(inclusive_scan, true)
FULLTILT_SCAN(exclusive_scan, false)

}  // namespace cooperative_groups
