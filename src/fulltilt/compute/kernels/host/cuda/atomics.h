// Atomic functions, for the types that CUDA has them for. They are relaxed, as CUDA's are.
#pragma once

namespace fulltilt {

template <class T, class Update>
T update_atomically(T* address, Update update) {
  T old, updated;
  __atomic_load(address, &old, __ATOMIC_RELAXED);
  do {
    updated = update(old);
  } while (!__atomic_compare_exchange(address, &old, &updated, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return old;
}

template <class T>
T compare_and_swap(T* address, T expected, T value) {
  __atomic_compare_exchange_n(address, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

}  // namespace fulltilt

#define FULLTILT_SCOPES(name, T, parameters, result)  \
  inline T name parameters { return result; }         \
  inline T name##_block parameters { return result; } \
  inline T name##_system parameters { return result; }
#define FULLTILT_FETCH(name, T, builtin) \
  FULLTILT_SCOPES(name, T, (T * address, T value), builtin(address, value, __ATOMIC_RELAXED))
#define FULLTILT_UPDATE(name, T, updated) \
  FULLTILT_SCOPES(name, T, (T * address, T value), fulltilt::update_atomically(address, [=](T old) { return updated; }))
#define FULLTILT_CAS(T)                                             \
  FULLTILT_SCOPES(atomicCAS, T, (T * address, T expected, T value), \
                  fulltilt::compare_and_swap(address, expected, value))
#define FULLTILT_EXTREMES(T)                               \
  FULLTILT_UPDATE(atomicMin, T, value < old ? value : old) \
  FULLTILT_UPDATE(atomicMax, T, value > old ? value : old)
#define FULLTILT_INTEGER_ATOMICS(T)                  \
  FULLTILT_FETCH(atomicAdd, T, __atomic_fetch_add)   \
  FULLTILT_FETCH(atomicAnd, T, __atomic_fetch_and)   \
  FULLTILT_FETCH(atomicOr, T, __atomic_fetch_or)     \
  FULLTILT_FETCH(atomicXor, T, __atomic_fetch_xor)   \
  FULLTILT_FETCH(atomicExch, T, __atomic_exchange_n) \
  FULLTILT_CAS(T)                                    \
  FULLTILT_EXTREMES(T)

FULLTILT_INTEGER_ATOMICS(int)
FULLTILT_INTEGER_ATOMICS(unsigned)
FULLTILT_INTEGER_ATOMICS(unsigned long long)
FULLTILT_EXTREMES(long long)
FULLTILT_CAS(unsigned short)
FULLTILT_FETCH(atomicSub, int, __atomic_fetch_sub)
FULLTILT_FETCH(atomicSub, unsigned, __atomic_fetch_sub)
FULLTILT_UPDATE(atomicInc, unsigned, old >= value ? 0 : old + 1)
FULLTILT_UPDATE(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)
FULLTILT_UPDATE(atomicAdd, float, old + value)
FULLTILT_UPDATE(atomicAdd, double, old + value)
FULLTILT_UPDATE(atomicExch, float, value)
