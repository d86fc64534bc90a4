// A fiber's stack.
#pragma once

#include <sys/mman.h>

#include <atomic>

#include "../abi.h"
#include "../context.h"

namespace fulltilt {

class Stack {
 public:
  // A GPU allows a thread 512 KiB. Only the pages that are touched cost memory.
  static constexpr size_t kBytes = 1024 * 1024, kGuardBytes = 64 * 1024;
  static inline std::atomic<int> count{0};

  Stack() = default;
  Stack(const Stack&) = delete;
  ~Stack() {
    if (bottom_ == nullptr) return;
    munmap(bottom_ - kGuardBytes, kGuardBytes + kBytes);
    --count;
  }

  bool allocate(unsigned number) {
    void* memory = mmap(nullptr, kGuardBytes + kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return false;
    char* bottom = static_cast<char*>(memory) + kGuardBytes;
    if (mprotect(bottom, kBytes, PROT_READ | PROT_WRITE) != 0) {
      munmap(memory, kGuardBytes + kBytes);
      return false;
    }
    bottom_ = bottom;
    // Staggered, or all tops would share a few sets of the cache and the TLB.
    top_ = bottom + kBytes - number * (4096 + 320) % kGuardBytes;
    ++count;
    return true;
  }

  void* context(void (*start)()) const { return fulltilt_context(bottom_, top_, start); }
  uintptr_t bottom() const { return reinterpret_cast<uintptr_t>(bottom_); }

 private:
  char *bottom_ = nullptr, *top_ = nullptr;
};

}  // namespace fulltilt
