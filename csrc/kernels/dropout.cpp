// Dropout whose mask is a hash of the seed and each element's position. The backward pass computes the same mask
// again, and neither the thread count nor the instruction set changes it.
#include "kernels/operators.h"
#include "kernels/simd.h"
#include "runtime/threads.h"

namespace fulltilt::FULLTILT_ISA {
namespace {

// MurmurHash3's finaliser: every input bit flips about half of the output bits.
FULLTILT_INLINE Bits scramble(Bits bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

}  // namespace

void dropout(Index size, double probability, std::uint64_t seed, const float* input, float* output) {
  const auto dropped_below = static_cast<std::uint32_t>(probability * 0x1p32);
  const Vec scale = splat(static_cast<float>(1 / (1 - probability)));
  parallel_rows(ceil_div(size, kLanes), kLanes, [=](Range vectors) {
    const Range floats = Range{0, size}.block(vectors.begin * kLanes, vectors.size() * kLanes);
    for_each_vector(floats.size(), [&](Index offset, int lanes) {
      const Index at = floats.begin + offset;
      const Bits position = reinterpret_cast<Bits>(lane_numbers()) + static_cast<std::uint32_t>(at);
      const auto second_key = static_cast<std::uint32_t>((seed >> 32) + (at >> 32));
      const Bits random = scramble(scramble(position ^ static_cast<std::uint32_t>(seed)) + second_key);
      // A product rather than a choice, so that a dropped NaN still shows.
      store(output + at, load(input + at, lanes) * (random < dropped_below ? Vec{} : scale), lanes);
    });
  });
}

}  // namespace fulltilt::FULLTILT_ISA
