#include "runtime/scratch.h"

#include <new>

#include "runtime/platform.h"
#include "runtime/range.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

namespace fulltilt {
namespace {

struct Pages {
  std::byte* start = nullptr;
  std::size_t bytes = 0;

  void release() {
    ASAN_UNPOISON_MEMORY_REGION(start, bytes);
    if (start) unreserve_pages(start, bytes);
    start = nullptr;
    bytes = 0;
  }
  ~Pages() { release(); }
};

// Whole cache lines, and a gap in which AddressSanitizer can see an overrun.
std::size_t footprint(std::size_t floats) { return (floats + 15) / 16 * 64 + 192; }

}  // namespace

void carve_scratch(std::span<const Index> sizes, std::span<float*> buffers) {
  thread_local Pages pages;
  std::size_t total = 0;
  for (const Index size : sizes) total += footprint(size);
  if (total > pages.bytes) {
    pages.release();
    total = round_up(total, kHugePage);
    pages.start = reserve_pages(total);
    if (!pages.start || !commit_pages(pages.start, total)) throw std::bad_alloc();
    pages.bytes = total;
  }
  ASAN_POISON_MEMORY_REGION(pages.start, pages.bytes);
  std::byte* next = pages.start;
  for (std::size_t i = 0; i < sizes.size(); next += footprint(sizes[i++])) {
    ASAN_UNPOISON_MEMORY_REGION(next, sizes[i] * sizeof(float));
    buffers[i] = reinterpret_cast<float*>(next);
  }
}

}  // namespace fulltilt
