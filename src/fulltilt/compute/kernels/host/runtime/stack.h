// A fiber's stack, and the switch from one to another.
#pragma once

#include <sys/mman.h>

#include <atomic>

#include "../abi.h"

#if defined(__APPLE__)
#define FULLTILT_SWAP ".text\n.p2align 4\n.private_extern _fulltilt_swap\n_fulltilt_swap:\n"
#else
#define FULLTILT_SWAP ".text\n.p2align 4\n.globl fulltilt_swap\n.hidden fulltilt_swap\nfulltilt_swap:\n"
#endif

// Saves the caller's context in `from`, and resumes `to`. The hand-written ones end in a jump: a return would be
// mispredicted whenever the two fibers wait at different barriers, which is the rule.
extern "C" __attribute__((visibility("hidden"))) void fulltilt_swap(void** from, void* to);

#if defined(__x86_64__) && !defined(FULLTILT_UCONTEXT)
asm(FULLTILT_SWAP R"(
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rcx
  jmp *%rcx
)");

inline void* fulltilt_context(char*, char* top, void (*start)()) {
  void** saved = reinterpret_cast<void**>(top) - 8;  // six registers, `start`, and its own return address
  saved[6] = reinterpret_cast<void*>(start);
  saved[7] = nullptr;
  return saved;
}
#elif defined(__aarch64__) && !defined(FULLTILT_UCONTEXT)
asm(FULLTILT_SWAP R"(
  sub sp, sp, #160
  stp x29, x30, [sp]
  stp x19, x20, [sp, #16]
  stp x21, x22, [sp, #32]
  stp x23, x24, [sp, #48]
  stp x25, x26, [sp, #64]
  stp x27, x28, [sp, #80]
  stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x29, x30, [sp]
  ldp x19, x20, [sp, #16]
  ldp x21, x22, [sp, #32]
  ldp x23, x24, [sp, #48]
  ldp x25, x26, [sp, #64]
  ldp x27, x28, [sp, #80]
  ldp d8, d9, [sp, #96]
  ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  add sp, sp, #160
  br x30
)");

inline void* fulltilt_context(char*, char* top, void (*start)()) {
  void** saved = reinterpret_cast<void**>(top) - 20;
  saved[0] = nullptr;
  saved[1] = reinterpret_cast<void*>(start);
  return saved;
}
#else
#include <ucontext.h>

void fulltilt_swap(void** from, void* to) {
  ucontext_t here;
  *from = &here;
  swapcontext(&here, static_cast<ucontext_t*>(to));
}

inline void* fulltilt_context(char* bottom, char* top, void (*start)()) {
  ucontext_t* context = reinterpret_cast<ucontext_t*>(top) - 1;
  getcontext(context);
  context->uc_stack.ss_sp = bottom;
  context->uc_stack.ss_size = reinterpret_cast<char*>(context) - bottom;
  context->uc_link = nullptr;
  makecontext(context, start, 0);
  return context;
}
#endif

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
