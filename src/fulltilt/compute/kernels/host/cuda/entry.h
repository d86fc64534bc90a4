// Describes the user's kernel to Python, and calls it for the runtime.
#pragma once

#include <limits.h>

#include <type_traits>
#include <utility>

#include "threads.h"

namespace fulltilt {

// The type of a vector's numbers.
template <class T, class = void>
struct Number {
  using Type = T;
};

template <class T>
struct Number<T, std::void_t<decltype(T::x)>> {
  using Type = decltype(T::x);
};

// 'f' for a float that NumPy has, 'b' for bfloat16, and 'i' for an integer.
template <class T>
inline constexpr char kKind = std::is_floating_point_v<T>                  ? 'f'
                              : std::is_integral_v<T> || std::is_enum_v<T> ? 'i'
                                                                           : '?';

template <class T>
constexpr Parameter describe_parameter(const char* name) {
  using Target = std::remove_pointer_t<T>;
  if constexpr (std::is_void_v<Target>) {
    return {name, true, std::is_const_v<Target>, 'v', 0, 0};
  } else {
    using Element = std::remove_all_extents_t<Target>;
    using N = typename Number<Element>::Type;
    return {name,      std::is_pointer_v<T>, std::is_const_v<Target>, kKind<std::remove_cv_t<N>>,
            sizeof(N), sizeof(Element)};
  }
}

template <class T>
Constant describe_constant(T& variable) {
  return {(void*)&variable, std::is_const_v<T> ? 0 : sizeof variable};
}

template <class T>
FULLTILT_UNCHECKED T unpack(const Argument* argument) {
  T value;
  __builtin_memcpy(&value, argument, sizeof value < sizeof *argument ? sizeof value : sizeof *argument);
  return value;
}

template <auto kernel, class Signature = decltype(kernel)>
struct Entry {
  static_assert(sizeof(Signature) == 0, "a __global__ function must return void");
};

template <auto kernel, class... T>
struct Entry<kernel, void (*)(T...) noexcept> : Entry<kernel, void (*)(T...)> {};

template <auto kernel, class... T>
struct Entry<kernel, void (*)(T...)> {
  // `names` are those that Python read, which may be too few.
  template <size_t count>
  static Kernel* describe(const char* const (&names)[count], const Constant* constants, bool prints) {
    size_t i = 0;
    static const Parameter parameters[] = {describe_parameter<T>(i < count ? names[i++] : "")..., {}};
    static Kernel description{sizeof...(T), parameters, constants, kMostSharedBytes, nullptr, nullptr,
                              nullptr,      prints,     1e9};
    if constexpr (FULLTILT_CHECK || FULLTILT_WAITS) {
      description.run_thread = run_thread;
    } else {
      description.run_blocks = run;
    }
#if FULLTILT_CHECK
    description.checked_shared = &shared_variables;
#endif
    return &description;
  }

  FULLTILT_UNCHECKED static void run_thread(Block* own) { run(own, 1); }

  FULLTILT_UNCHECKED static void run(Block* own, unsigned blocks) {
    block = own;
    FULLTILT_ASSIGN(threadIdx, own->current->index);
    FULLTILT_ASSIGN(blockIdx, own->index);
    FULLTILT_ASSIGN(blockDim, own->size);
    FULLTILT_ASSIGN(gridDim, own->grid);
    call(own->arguments, blocks, std::index_sequence_for<T...>());
  }

  template <size_t... i>
  FULLTILT_UNCHECKED static void call(const Argument* arguments, unsigned blocks, std::index_sequence<i...>) {
    if constexpr (FULLTILT_CHECK || FULLTILT_WAITS) {
      kernel(unpack<T>(arguments + i)...);
    } else if ((blockIdx.x + uint64_t(blocks)) * blockDim.x <= INT_MAX) {
      if constexpr (FULLTILT_BOUNDED) {  // one block tests `__launch_bounds__`, which would keep a loop from
                                         // vectorising
        is_within_bounds = false;
        loop_over_threads(unpack<T>(arguments + i)...);
        --blocks, ++blockIdx.x;
      }
      loop_over_columns(blocks, unpack<T>(arguments + i)...);
    } else {
      is_within_bounds = false;
      for (; blocks > 0; --blocks, ++blockIdx.x) loop_over_threads(unpack<T>(arguments + i)...);
    }
  }

  // The usual `blockIdx.x * blockDim.x + threadIdx.x` folds to `column`. The compiler knows that an int does not
  // wrap round, so it sees consecutive addresses, and vectorises.
  __attribute__((flatten, noinline)) static void loop_over_columns(unsigned blocks, T... values) {
    for (; blocks > 0; --blocks, ++blockIdx.x) {
      const unsigned first = blockIdx.x * blockDim.x;
      const int end = first + blockDim.x;
      if (int(first) < 0) __builtin_unreachable();
      for (unsigned z = 0; z < blockDim.z; ++z) {
        for (unsigned y = 0; y < blockDim.y; ++y) {
          for (int column = first; column < end; ++column) {
            threadIdx.x = column - first, threadIdx.y = y, threadIdx.z = z;
            if constexpr (FULLTILT_BOUNDED) is_within_bounds = true;
            kernel(values...);
          }
        }
      }
    }
  }

  __attribute__((cold, noinline)) static void loop_over_threads(T... values) {
    for (unsigned i = 0; i < blockDim.x * blockDim.y * blockDim.z; ++i) {
      threadIdx.x = i % blockDim.x, threadIdx.y = i / blockDim.x % blockDim.y,
      threadIdx.z = i / blockDim.x / blockDim.y;
      kernel(values...);
    }
  }
};

}  // namespace fulltilt
