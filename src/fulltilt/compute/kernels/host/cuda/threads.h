// Indices, barriers, shared memory and faults.
#pragma once

#include <stdio.h>

#include <type_traits>

#include "../abi.h"
#include "../context.h"
#include "vectors.h"

#if FULLTILT_CHECK
#define FULLTILT_PER_CORE static  // a checked launch runs on one
#define FULLTILT_UNCHECKED __attribute__((no_sanitize("address", "undefined"), no_instrument_function, noinline))
#else
#define FULLTILT_PER_CORE static thread_local
#define FULLTILT_UNCHECKED
#endif

// As a last parameter, it says where the function was called.
#define FULLTILT_CALLER const char *file = __builtin_FILE(), int line = __builtin_LINE()

// The compiler can keep these in registers as long as it sees every use, and none takes their address. To Clang,
// assigning a whole struct does.
#define FULLTILT_ASSIGN(to, from) (to.x = from.x, to.y = from.y, to.z = from.z)
FULLTILT_PER_CORE uint3 threadIdx, blockIdx;
FULLTILT_PER_CORE dim3 blockDim, gridDim;
constexpr int warpSize = fulltilt::kWarpSize;

namespace fulltilt {

FULLTILT_PER_CORE Block* block;

[[noreturn]] FULLTILT_UNCHECKED static void fail(const char* file, int line, const char* message) {
  FULLTILT_ASSIGN(block->current->index, threadIdx);
  FULLTILT_ASSIGN(block->index, blockIdx);
  block->fail({file, line}, message);
  __builtin_unreachable();
}

FULLTILT_UNCHECKED static inline void switch_threads(Thread* self, Thread* next) {
  if (next != self) fulltilt_swap(&self->context, next->context);
  FULLTILT_ASSIGN(threadIdx, self->index);
}

FULLTILT_UNCHECKED static inline int wait_for_block(bool vote, const char* file, int line) {
  Block* own = block;
  Thread *self = own->current, *next = own->ready.first;
  if (!FULLTILT_CHECK && next && own->arrived > 0 && own->barrier.line == line) {
    // Neither the first to arrive nor the last, which is common enough to spare it the call.
    ++own->arrived;
    own->yes_votes += vote;
    own->at_barrier.push(self);
    own->ready.first = next->behind;
    own->current = next;
  } else {
    next = own->wait_for_block(vote, {file, line});
  }
  switch_threads(self, next);
  return own->votes;
}

FULLTILT_PER_CORE bool is_within_bounds;

// Starts a kernel that has `__launch_bounds__`.
static inline void require_bounds(const char* file, int line, unsigned threads, int = 0, int = 0) {
  if (!is_within_bounds && threads && blockDim.x * blockDim.y * blockDim.z > threads) {
    fail(file, line, "is in a larger block than __launch_bounds__ allows, which a GPU would not launch");
  }
}

#if FULLTILT_CHECK
static SharedVariable* shared_variables;

// Holds a `__shared__` variable between margins, which tell whose a stray address is.
template <class T>
struct CheckedShared {
  SharedVariable variable;
  alignas(128) char memory[kSharedMargin + sizeof(T) + kSharedMargin];

  FULLTILT_UNCHECKED T& declare(const char* name) {
    variable = {name, memory + kSharedMargin, sizeof(T), sizeof(std::remove_all_extents_t<T>), shared_variables};
    shared_variables = &variable;
    for (size_t i = 0; i < sizeof(T); ++i) variable.address[i] = -1;
    char* volatile opaque = variable.address;  // the compiler checks no access to what it knows for a global
    return *reinterpret_cast<T*>(opaque);
  }
};

static inline void* dynamic_shared() {
  static CheckedShared<char[kMostSharedBytes]> storage;
  static char* const memory = storage.declare(nullptr);
  return memory;
}
#else
static inline void* dynamic_shared() {
  alignas(128) static thread_local char memory[kMostSharedBytes];
  return memory;
}
#endif

}  // namespace fulltilt

static inline void __syncthreads(FULLTILT_CALLER) { fulltilt::wait_for_block(false, file, line); }
static inline int __syncthreads_count(int vote, FULLTILT_CALLER) { return fulltilt::wait_for_block(vote, file, line); }
static inline int __syncthreads_or(int vote, FULLTILT_CALLER) { return fulltilt::wait_for_block(vote, file, line) > 0; }
static inline int __syncthreads_and(int vote, FULLTILT_CALLER) { return !fulltilt::wait_for_block(!vote, file, line); }

inline void __threadfence_block() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __threadfence(); }

[[noreturn]] static inline void __trap(FULLTILT_CALLER) { fulltilt::fail(file, line, "called __trap()"); }

#undef assert
#define assert(...) \
  ((__VA_ARGS__) ? void() : fulltilt::fail(__FILE__, __LINE__, "failed the assertion `" #__VA_ARGS__ "`"))
