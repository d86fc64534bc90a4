// All that depends on the operating system or on the processor's control registers.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace fulltilt {

// Arithmetic on denormals is up to a hundred times slower, and gradients decay into them late in training.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;

 private:
  std::uint64_t saved_;
};

// How long this thread has had a core. Windows cannot tell finely enough, and gives the time of day.
std::chrono::nanoseconds time_on_core();
// Tells the core that this thread only waits.
void relax();

bool has_avx2();
bool has_avx512();
bool has_avx_vnni();
bool has_avx512_vnni();

constexpr std::size_t kHugePage = 2 << 20;

// Address space that takes memory only once touched, in huge pages where possible. Null if there is none left.
// `bytes` is a multiple of kHugePage.
std::byte* reserve_pages(std::size_t bytes);
// Comes before their first use, since Windows promises no memory that it does not have. False if it has none.
bool commit_pages(std::byte* start, std::size_t bytes);
void unreserve_pages(std::byte* start, std::size_t bytes);
// Gives the memory back to the system but keeps the addresses usable.
void discard_pages(std::byte* start, std::size_t bytes);

}  // namespace fulltilt
