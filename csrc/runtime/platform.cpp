#include "runtime/platform.h"

#include <sys/mman.h>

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

FlushDenormals::FlushDenormals() : saved_(float_mode()) { set_float_mode(saved_ | kFlushBits); }
FlushDenormals::~FlushDenormals() { set_float_mode(saved_); }

#if defined(__x86_64__)
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
}
bool has_avx_vnni() {
  unsigned features, unused[3];
  return has_avx2() && __get_cpuid_count(7, 1, &features, &unused[0], &unused[1], &unused[2]) && (features >> 4 & 1);
}
bool has_avx512_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }
bool is_amd() { return __builtin_cpu_is("amd"); }
bool is_zen3_or_later() {
  unsigned version, unused[3];
  if (!is_amd() || !__get_cpuid(1, &version, &unused[0], &unused[1], &unused[2])) return false;
  return (version >> 8 & 0xf) + (version >> 20 & 0xff) >= 0x19;  // the family
}
#else
bool has_avx_vnni() { return false; }
bool has_avx512_vnni() { return false; }
bool is_zen3_or_later() { return false; }
bool is_amd() { return false; }
bool has_avx2() { return false; }
bool has_avx512() { return false; }
#endif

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

void unreserve_pages(std::byte* start, std::size_t bytes) { munmap(start, bytes); }
void discard_pages(std::byte* start, std::size_t bytes) { madvise(start, bytes, MADV_DONTNEED); }

}  // namespace fulltilt
