// What the runtime, which is compiled once, and each compiled kernel know of each other. program.py mirrors a part.
#pragma once

#include <stddef.h>
#include <stdint.h>

struct uint3 {
  unsigned x, y, z;
};

namespace fulltilt {

constexpr unsigned kWarpSize = 32;
constexpr unsigned kMostThreads = 1024;
constexpr size_t kMostSharedBytes = 227 * 1024;
constexpr size_t kSharedMargin = 64 * 1024;  // unused bytes on each side of checked shared memory

// A line of the user's source.
struct Site {
  const char* file = nullptr;
  int line = 0;
};

union Argument {
  struct {
    char* address;
    size_t bytes;
  } array;
  char value[32];
};

// What the compiler found a parameter to be. For a pointer, the rest describes what it points to.
struct Parameter {
  const char* name;
  int is_pointer, is_const, kind, number_bytes, bytes;
};

struct Constant {
  void* address;
  size_t bytes;  // that may be written
};

// A `__shared__` variable of a checked kernel.
struct SharedVariable {
  const char* name;  // null for the dynamic memory
  char* address;
  size_t bytes, element_bytes;
  SharedVariable* next;
};

enum class WarpOperation { kShuffle, kBallot, kMatch, kConverge };

struct Thread {
  void* context;
  uint3 index;
  uint64_t result;  // of the warp operation that it waited for
  Thread* behind;   // in its queue
};

struct Queue {
  Thread *first = nullptr, *last = nullptr;

  __attribute__((always_inline)) void push(Thread* thread) {
    thread->behind = nullptr;
    (first ? last->behind : first) = thread;
    last = thread;
  }
};

// The block that a core is running. Each `wait_` returns the thread to switch to.
class Block {
 public:
  uint3 index, size, grid;
  const Argument* arguments;
  Thread* current;
  int votes;  // at the last barrier
  Queue ready, at_barrier;
  Site barrier;
  unsigned arrived, yes_votes;

  virtual Thread* wait_for_block(bool vote, Site site) = 0;
  virtual Thread* wait_for_warp(WarpOperation operation, unsigned mask, uint64_t value, unsigned source, Site site) = 0;
  virtual Thread* wait_for_tile(unsigned size, Site site) = 0;  // of several warps
  virtual void check_access(uintptr_t address, size_t bytes, bool is_write) = 0;
  virtual void check_stack() = 0;
  // Abandons the launch.
  virtual void fail(Site site, const char* message) = 0;
};

struct Kernel {
  int parameter_count;
  const Parameter* parameters;
  const Constant* constants;
  size_t most_shared_bytes;
  void (*run_thread)(Block*);                  // the current one
  void (*run_blocks)(Block*, unsigned count);  // along x; null if each thread needs a stack of its own
  SharedVariable* const* checked_shared;       // null unless it is checked
  bool prints;
  float nanoseconds_per_thread;  // in its last launch
};

struct Launch {
  uint3 grid, block;
  unsigned shared_bytes, cores;
  const Argument* arguments() const { return reinterpret_cast<const Argument*>(this + 1); }
};

struct Fault {
  Site site;
  uint3 thread, block;
  char message[400];
};

}  // namespace fulltilt
