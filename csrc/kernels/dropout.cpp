// Dropout whose mask is a hash of the seed and each value's place in the whole batch. The backward pass computes the
// same mask again, and no thread count, worker count, memory layout or instruction set changes it.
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

void dropout(const Mask& shared_mask, const float* input, float* output) {
  constexpr Index kRun = 1024;  // a long row is cut into runs, so that threads can share it
  const Mask mask = shared_mask;
  const auto dropped_below = static_cast<std::uint32_t>(mask.probability * 0x1p32);
  const Vec scale = splat(static_cast<float>(1 / (1 - mask.probability)));
  const Bits lane_places = reinterpret_cast<Bits>(lane_numbers()) * static_cast<std::uint32_t>(mask.pixels);
  const auto first_key = static_cast<std::uint32_t>(mask.seed),
             second_key = static_cast<std::uint32_t>(mask.seed >> 32);
  const Index runs = ceil_div(mask.channels, kRun);
  parallel_rows(mask.samples * mask.pixels * runs, std::min(mask.channels, kRun), [=](Range share) {
    for (Index index = share.begin; index < share.end; ++index) {
      const Index row = index / runs,
                  row_place = mask.first + row / mask.pixels * mask.sample_stride + row % mask.pixels;
      const Range channels = Range{0, mask.channels}.block(index % runs * kRun, kRun);
      for_each_vector(channels.size(), [&](Index offset, int lanes) {
        const Index channel = channels.begin + offset, at = row * mask.channels + channel;
        const Bits place = lane_places + static_cast<std::uint32_t>(row_place + channel * mask.pixels);
        const Bits random = scramble(scramble(place ^ first_key) + second_key);
        // A product rather than a choice, so that a dropped NaN still shows.
        store(output + at, load(input + at, lanes) * (random < dropped_below ? Vec{} : scale), lanes);
      });
    }
  });
}

}  // namespace fulltilt::FULLTILT_ISA
