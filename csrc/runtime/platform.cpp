#include "runtime/platform.h"

#if defined(_WIN32)
#define NOMINMAX
#include <windows.h>
#else
#include <sys/mman.h>
#include <time.h>
#endif

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#endif

namespace fulltilt {
namespace {

#if defined(__x86_64__)
constexpr std::uint64_t kFlushBits = 0x8040;  // flush-to-zero and denormals-are-zero
std::uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr std::uint64_t kFlushBits = 1 << 24;
std::uint64_t float_mode() {
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr std::uint64_t kFlushBits = 0;
std::uint64_t float_mode() { return 0; }
void set_float_mode(std::uint64_t) {}
#endif

}  // namespace

// Writing the mode is slow and reading it is not, so a nested one writes nothing.
FlushDenormals::FlushDenormals() : saved_(float_mode()) {
  if (~saved_ & kFlushBits) set_float_mode(saved_ | kFlushBits);
}
FlushDenormals::~FlushDenormals() {
  if (~saved_ & kFlushBits) set_float_mode(saved_);
}

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

#if defined(__x86_64__)
namespace {

// Asked directly, since __builtin_cpu_supports says no to everything when zig links the program.
struct Leaf {
  unsigned a = 0, b = 0, c = 0, d = 0;
  explicit Leaf(unsigned leaf, unsigned part = 0) { __get_cpuid_count(leaf, part, &a, &b, &c, &d); }
};

bool has_all(unsigned found, unsigned wanted) { return (found & wanted) == wanted; }

// Whether the operating system keeps these registers when it switches threads.
bool system_saves(unsigned registers) {
  if (!has_all(Leaf(1).c, bit_OSXSAVE)) return false;
  unsigned low, high;
  asm("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return has_all(low, registers);
}

// Read once, since a virtual machine takes microseconds to answer.
struct Processor {
  const Leaf basic{1}, extended{7}, further{7, 1};
  const bool avx2 = system_saves(0x6) && has_all(basic.c, bit_AVX | bit_FMA) && has_all(extended.b, bit_AVX2);
  const bool avx512 =
      avx2 && system_saves(0xe6) && has_all(extended.b, bit_AVX512F | bit_AVX512DQ | bit_AVX512VL | bit_AVX512BW);
};

const Processor& processor() {
  static const Processor instance;
  return instance;
}

}  // namespace

bool has_avx2() { return processor().avx2; }
bool has_avx512() { return processor().avx512; }
bool has_avx_vnni() { return has_avx2() && has_all(processor().further.a, 1 << 4); }
bool has_avx512_vnni() { return has_avx512() && has_all(processor().extended.c, bit_AVX512VNNI); }
#else
bool has_avx_vnni() { return false; }
bool has_avx512_vnni() { return false; }
bool has_avx2() { return false; }
bool has_avx512() { return false; }
#endif

#if defined(_WIN32)
std::chrono::nanoseconds time_on_core() { return std::chrono::steady_clock::now().time_since_epoch(); }

std::byte* reserve_pages(std::size_t bytes) {
  return static_cast<std::byte*>(VirtualAlloc(nullptr, bytes, MEM_RESERVE, PAGE_READWRITE));
}

bool commit_pages(std::byte* start, std::size_t bytes) {
  return VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE) != nullptr;
}

void unreserve_pages(std::byte* start, std::size_t) { VirtualFree(start, 0, MEM_RELEASE); }

void discard_pages(std::byte* start, std::size_t bytes) {
  VirtualAlloc(start, bytes, MEM_RESET, PAGE_READWRITE);
  VirtualUnlock(start, bytes);  // on pages that are not locked, this takes them out of the working set
}
#else
std::chrono::nanoseconds time_on_core() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

std::byte* reserve_pages(std::size_t bytes) {
  void* mapped =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, /*fd=*/-1, /*offset=*/0);
  if (mapped == MAP_FAILED) return nullptr;
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(mapped) % kHugePage;
  std::byte* start = static_cast<std::byte*>(mapped) + lead;
  if (lead) munmap(mapped, lead);
  munmap(start + bytes, kHugePage - lead);
#ifdef MADV_HUGEPAGE
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
  return start;
}

bool commit_pages(std::byte*, std::size_t) { return true; }
void unreserve_pages(std::byte* start, std::size_t bytes) { munmap(start, bytes); }
void discard_pages(std::byte* start, std::size_t bytes) { madvise(start, bytes, MADV_DONTNEED); }
#endif

}  // namespace fulltilt
