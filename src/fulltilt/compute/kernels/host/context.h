// The switch from one fiber to another.
#pragma once

// fulltilt_swap saves the caller's context in `from`, and resumes `to`. The hand-written ones end in a jump: a return
// would be mispredicted whenever the two fibers wait at different barriers, which is the rule.
// fulltilt_context makes a context that calls `start` on the given stack.

#if defined(__x86_64__) && !defined(FULLTILT_UCONTEXT)
// It is inline because a call that never returns is slow too. The compiler saves what it needs, apart from the
// two registers that may hold its frame.
__attribute__((always_inline, no_instrument_function)) inline void fulltilt_swap(void** from, void* to) {
  asm volatile(
      R"(
    lea -128(%%rsp), %%rsp  # past the red zone
    lea 1f(%%rip), %%rax
    push %%rax
    push %%rbp
    push %%rbx
    mov %%rsp, (%0)
    mov %1, %%rsp
    pop %%rbx
    pop %%rbp
    pop %%rax
    jmp *%%rax
 1: lea 128(%%rsp), %%rsp
  )"
      : "+D"(from), "+S"(to)
      :
      : "memory", "cc", "rax", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
#if defined(__AVX512F__)
        "xmm16", "xmm17", "xmm18", "xmm19", "xmm20", "xmm21", "xmm22", "xmm23", "xmm24", "xmm25", "xmm26", "xmm27",
        "xmm28", "xmm29", "xmm30", "xmm31", "k0", "k1", "k2", "k3", "k4", "k5", "k6", "k7",
#endif
#if defined(__APX_F__)
        "r16", "r17", "r18", "r19", "r20", "r21", "r22", "r23", "r24", "r25", "r26", "r27", "r28", "r29", "r30", "r31",
#endif
        "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12",
        "xmm13", "xmm14", "xmm15", "st", "st(1)", "st(2)", "st(3)", "st(4)", "st(5)", "st(6)", "st(7)");
}

inline void* fulltilt_context(char*, char* top, void (*start)()) {
  void** saved = reinterpret_cast<void**>(top) - 4;  // rbx, rbp, `start`, and its own return address
  saved[2] = reinterpret_cast<void*>(start);
  saved[1] = saved[3] = nullptr;
  return saved;
}
#elif defined(__aarch64__) && !defined(FULLTILT_UCONTEXT)
#if defined(__APPLE__)
#define FULLTILT_SWAP_LABEL ".text\n.p2align 4\n.private_extern _fulltilt_swap\n_fulltilt_swap:\n"
#else
#define FULLTILT_SWAP_LABEL ".text\n.p2align 4\n.globl fulltilt_swap\n.hidden fulltilt_swap\nfulltilt_swap:\n"
#endif

extern "C" __attribute__((visibility("hidden"))) void fulltilt_swap(void** from, void* to);
asm(FULLTILT_SWAP_LABEL R"(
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

__attribute__((no_sanitize("address", "undefined"), no_instrument_function)) inline void fulltilt_swap(void** from,
                                                                                                       void* to) {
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
