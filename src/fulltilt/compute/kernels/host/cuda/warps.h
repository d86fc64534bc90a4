// Shuffles and votes.
#pragma once

#include "threads.h"

namespace fulltilt {

FULLTILT_UNCHECKED static inline uint64_t wait_for_warp(WarpOperation operation, unsigned mask, uint64_t value,
                                                        unsigned source, const char* file, int line) {
  Thread* self = block->current;
  switch_threads(self, block->wait_for_warp(operation, mask, value, source, {file, line}));
  return self->result;
}

static inline unsigned rank_in_block() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
static inline unsigned lane() { return rank_in_block() % kWarpSize; }

template <class T>
inline constexpr bool kFitsShuffle = std::is_arithmetic_v<T> && sizeof(T) <= 8;

template <class T>
uint64_t bits_of(T value) {
  static_assert(kFitsShuffle<T>, "a warp function takes a single number");
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  return bits;
}

template <class T>
static T shuffle(unsigned mask, T value, unsigned source, int width, const char* file, int line) {
  if (width < 1 || width > warpSize || (width & (width - 1)) != 0) {
    fail(file, line, "shuffled with a width other than 1, 2, 4, 8, 16 or 32");
  }
  const uint64_t bits = wait_for_warp(WarpOperation::kShuffle, mask, bits_of(value), source, file, line);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace fulltilt

// The unary plus promotes small integers, as CUDA's overloads do. The hardware reads five bits of a lane or distance.
template <class T>
static auto __shfl_sync(unsigned mask, T value, int source, int width = warpSize, FULLTILT_CALLER) {
  return fulltilt::shuffle(mask, +value, (fulltilt::lane() & -width) | (source & (width - 1)), width, file, line);
}

template <class T>
static auto __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize, FULLTILT_CALLER) {
  const unsigned lane = fulltilt::lane(), step = delta % warpSize;
  return fulltilt::shuffle(mask, +value, (lane & (width - 1)) >= step ? lane - step : lane, width, file, line);
}

template <class T>
static auto __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize, FULLTILT_CALLER) {
  const unsigned lane = fulltilt::lane(), source = lane + delta % warpSize;
  return fulltilt::shuffle(mask, +value, source <= (lane | (width - 1)) ? source : lane, width, file, line);
}

template <class T>
static auto __shfl_xor_sync(unsigned mask, T value, int flips, int width = warpSize, FULLTILT_CALLER) {
  const unsigned lane = fulltilt::lane(), source = (lane ^ flips) % warpSize;
  return fulltilt::shuffle(mask, +value, source <= (lane | (width - 1)) ? source : lane, width, file, line);
}

static inline unsigned __ballot_sync(unsigned mask, int vote, FULLTILT_CALLER) {
  return fulltilt::wait_for_warp(fulltilt::WarpOperation::kBallot, mask, vote != 0, 0, file, line);
}

static inline int __any_sync(unsigned mask, int vote, FULLTILT_CALLER) {
  return __ballot_sync(mask, vote, file, line) != 0;
}

static inline int __all_sync(unsigned mask, int vote, FULLTILT_CALLER) { return !__any_sync(mask, !vote, file, line); }
static inline void __syncwarp(unsigned mask = ~0u, FULLTILT_CALLER) { __ballot_sync(mask, 0, file, line); }

template <class T>
static unsigned __match_any_sync(unsigned mask, T value, FULLTILT_CALLER) {
  return fulltilt::wait_for_warp(fulltilt::WarpOperation::kMatch, mask, fulltilt::bits_of(+value), 0, file, line);
}

static inline unsigned __activemask(FULLTILT_CALLER) {
  return fulltilt::wait_for_warp(fulltilt::WarpOperation::kConverge, ~0u, 1, 0, file, line);
}
