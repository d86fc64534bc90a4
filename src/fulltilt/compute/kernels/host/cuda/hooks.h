// The functions that the compiler's instrumentation calls. Having our own spares the sanitizers' runtimes, which
// cannot be loaded into a running process.
#pragma once

#include <stdio.h>
#include <string.h>

#include "threads.h"

#define FULLTILT_HOOK extern "C" FULLTILT_UNCHECKED __attribute__((used)) void

namespace fulltilt {

// How the data of every report of undefined behaviour starts.
struct Report {
  const char* file;
  unsigned line, column;
  const struct {
    uint16_t kind, info;
  }* types[2];
};

[[noreturn]] FULLTILT_UNCHECKED static void fail(void* report, const char* message) {
  fail(static_cast<Report*>(report)->file, static_cast<Report*>(report)->line, message);
}

}  // namespace fulltilt

FULLTILT_HOOK __ubsan_handle_divrem_overflow_abort(void* report, void*, void* divisor) {
  fulltilt::fail(report, divisor ? "divided the most negative integer by -1" : "divided an integer by zero");
}

FULLTILT_HOOK __ubsan_handle_missing_return(void* report) {
  fulltilt::fail(report, "reached the end of this function without returning a value");
}

#if FULLTILT_CHECK
FULLTILT_HOOK __ubsan_handle_divrem_overflow(void* report, void* dividend, void* divisor) {
  __ubsan_handle_divrem_overflow_abort(report, dividend, divisor);
}

// Signed overflow is instrumented for the sake of division. The rest wraps round, as on a GPU.
FULLTILT_HOOK __ubsan_handle_add_overflow(void*, void*, void*) {}
FULLTILT_HOOK __ubsan_handle_sub_overflow(void*, void*, void*) {}
FULLTILT_HOOK __ubsan_handle_mul_overflow(void*, void*, void*) {}
FULLTILT_HOOK __ubsan_handle_negate_overflow(void*, void*) {}

FULLTILT_HOOK __ubsan_handle_out_of_bounds(void* report, void* index) {
  const unsigned info = static_cast<fulltilt::Report*>(report)->types[1]->info, spare = 64 - (1 << (info >> 1));
  const uint64_t high = uint64_t(index) << spare;
  char message[100];
  snprintf(message, sizeof message, "indexed an array out of bounds, with %lld",
           static_cast<long long>(info & 1 ? int64_t(high) >> spare : high >> spare));
  fulltilt::fail(report, message);
}

FULLTILT_HOOK __ubsan_handle_type_mismatch_v1(void* report, void*) {
  fulltilt::fail(report, "used an address that is misaligned for its type");
}

FULLTILT_HOOK __cyg_profile_func_enter(void*, void*) {
  if (fulltilt::block) fulltilt::block->check_stack();
}

FULLTILT_HOOK __cyg_profile_func_exit(void*, void*) {}

namespace fulltilt {

FULLTILT_UNCHECKED static void check_access(const void* address, size_t bytes, bool is_write) {
  if (block) block->check_access(uintptr_t(address), bytes, is_write);  // there is none as the library loads
}

}  // namespace fulltilt

#define FULLTILT_ACCESS_HOOKS(bytes)                                                                           \
  FULLTILT_HOOK __asan_load##bytes##_noabort(void* address) { fulltilt::check_access(address, bytes, false); } \
  FULLTILT_HOOK __asan_store##bytes##_noabort(void* address) { fulltilt::check_access(address, bytes, true); }

FULLTILT_ACCESS_HOOKS(1)
FULLTILT_ACCESS_HOOKS(2)
FULLTILT_ACCESS_HOOKS(4)
FULLTILT_ACCESS_HOOKS(8)
FULLTILT_ACCESS_HOOKS(16)
FULLTILT_HOOK __asan_loadN_noabort(void* address, long bytes) { fulltilt::check_access(address, bytes, false); }
FULLTILT_HOOK __asan_storeN_noabort(void* address, long bytes) { fulltilt::check_access(address, bytes, true); }
FULLTILT_HOOK __asan_init() {}
FULLTILT_HOOK __asan_handle_no_return() {}
FULLTILT_HOOK __asan_before_dynamic_init(const void*) {}
FULLTILT_HOOK __asan_after_dynamic_init() {}

extern "C" FULLTILT_UNCHECKED __attribute__((used)) void* __asan_memmove(void* to, const void* from, size_t bytes) {
  fulltilt::check_access(from, bytes, false);
  fulltilt::check_access(to, bytes, true);
  return memmove(to, from, bytes);
}

extern "C" FULLTILT_UNCHECKED __attribute__((used)) void* __asan_memcpy(void* to, const void* from, size_t bytes) {
  return __asan_memmove(to, from, bytes);
}

extern "C" FULLTILT_UNCHECKED __attribute__((used)) void* __asan_memset(void* to, int value, size_t bytes) {
  fulltilt::check_access(to, bytes, true);
  return memset(to, value, bytes);
}

namespace std {
using ::__asan_memcpy;
using ::__asan_memset;
}  // namespace std

#define memcpy __asan_memcpy
#define memset __asan_memset
#endif
