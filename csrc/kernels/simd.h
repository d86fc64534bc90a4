// The vector type that every kernel is written over, and the only file with compiler- or ISA-specific constructs.
//
// This folder is compiled once per instruction set, each time into the namespace fulltilt::FULLTILT_ISA.
#pragma once

#include <cmath>
#include <cstring>
#include <utility>

#include "runtime/range.h"

#if defined(FULLTILT_IS_avx512) || defined(FULLTILT_IS_avx2)
#include <immintrin.h>
#elif defined(FULLTILT_IS_neon)
#include <arm_neon.h>
#endif

#define FULLTILT_INLINE inline __attribute__((always_inline))
#define FULLTILT_INLINE_LAMBDA __attribute__((always_inline))
#define FULLTILT_UNROLL _Pragma("GCC unroll 64")
#define FULLTILT_QUOTE(name) #name
#define FULLTILT_NAME(name) FULLTILT_QUOTE(name)

namespace fulltilt::FULLTILT_ISA {

// portable16 has AVX-512's shape in plain C++, so that any processor can test the logic for 16 lanes.
#if defined(FULLTILT_IS_avx512) || defined(FULLTILT_IS_portable16)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(FULLTILT_IS_avx2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(FULLTILT_IS_neon)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

// Arithmetic, comparisons and `mask ? a : b` work lane by lane.
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
// Not `using`, with which Clang ignores the alignment.
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
static_assert(alignof(UnalignedVec) == alignof(float));

FULLTILT_INLINE Vec splat(float value) { return value - Vec{}; }
FULLTILT_INLINE Vec load(const void* from) { return *static_cast<const UnalignedVec*>(from); }
FULLTILT_INLINE void store(void* to, Vec value) { *static_cast<UnalignedVec*>(to) = value; }
FULLTILT_INLINE Vec as_floats(Ints bits) { return reinterpret_cast<Vec>(bits); }
FULLTILT_INLINE Ints as_ints(Vec value) { return reinterpret_cast<Ints>(value); }
FULLTILT_INLINE void prefetch(const void* line) { __builtin_prefetch(line, /*write=*/0, /*into the L2 cache*/ 2); }

FULLTILT_INLINE Ints lane_numbers() {
  return []<int... Lane>(std::integer_sequence<int, Lane...>) {
    return Ints{Lane...};
  }(std::make_integer_sequence<int, kLanes>{});
}

// load_part and store_part touch only the first `count` lanes in memory, and load zeros into the others.
#if defined(FULLTILT_IS_avx512)
FULLTILT_INLINE Vec load_part(const void* from, int count) { return _mm512_maskz_loadu_ps((1u << count) - 1, from); }
FULLTILT_INLINE void store_part(void* to, Vec value, int count) { _mm512_mask_storeu_ps(to, (1u << count) - 1, value); }
FULLTILT_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
FULLTILT_INLINE Vec sqrt(Vec value) { return _mm512_maskz_sqrt_ps(0xffff, value); }
#elif defined(FULLTILT_IS_avx2)
FULLTILT_INLINE __m256i first_lanes(int count) { return reinterpret_cast<__m256i>(lane_numbers() < count); }
FULLTILT_INLINE Vec load_part(const void* from, int count) {
  return _mm256_maskload_ps(static_cast<const float*>(from), first_lanes(count));
}
// In pieces, since AMD's processors take some twenty cycles over a masked store.
FULLTILT_INLINE void store_part(void* to, Vec value, int count) {
  auto* at = static_cast<float*>(to);
  __m128 rest = _mm256_castps256_ps128(value);
  if (count & 4) _mm_storeu_ps(at, rest), rest = _mm256_extractf128_ps(value, 1), at += 4;
  if (count & 2) _mm_storeu_si64(at, _mm_castps_si128(rest)), rest = _mm_movehl_ps(rest, rest), at += 2;
  if (count & 1) _mm_store_ss(at, rest);
}
FULLTILT_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
FULLTILT_INLINE Vec sqrt(Vec value) { return _mm256_sqrt_ps(value); }
#else
[[gnu::noinline]] inline Vec load_part(const void* from, int count) {
  Vec value{};
  std::memcpy(&value, from, count * sizeof(float));
  return value;
}
[[gnu::noinline]] inline void store_part(void* to, Vec value, int count) {
  std::memcpy(to, &value, count * sizeof(float));
}
#if defined(FULLTILT_IS_neon)
FULLTILT_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
FULLTILT_INLINE Vec sqrt(Vec value) { return vsqrtq_f32(value); }
#else
FULLTILT_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
FULLTILT_INLINE Vec sqrt(Vec value) {
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = std::sqrt(value[lane]);
  return value;
}
#endif
#endif

// sum += a * b, in the register that holds `sum`. Left to itself, GCC moves a tile's sums about until some are spilled.
FULLTILT_INLINE void accumulate(Vec& sum, Vec a, Vec b) {
#if defined(FULLTILT_IS_avx512) || defined(FULLTILT_IS_avx2)
  Vec result = sum;  // an array whose element is an operand would be kept in memory
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  sum = result;
#else
  sum = fma(a, b, sum);
#endif
}

FULLTILT_INLINE Ints splat_bits(const float* from) {
  std::int32_t bits;
  std::memcpy(&bits, from, sizeof bits);
  return Ints{} + bits;
}

// Each lane of `a` and `b` holds two 16-bit integers. Adds both their products to the lane of `sum`.
template <bool HasVnni>
FULLTILT_INLINE void accumulate_pairs(Ints& sum, Ints a, Ints b) {
#if defined(FULLTILT_IS_avx512)
  Ints result = sum;
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  sum = result;
#elif defined(FULLTILT_IS_avx2)
  Ints result = sum, products;
  if constexpr (HasVnni) {
    asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(result) : "x"(a), "x"(b));
  } else {
    asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(result), "=&x"(products) : "x"(a), "x"(b));
  }
  sum = result;
#else
  const auto low = [](Ints pairs) { return reinterpret_cast<Ints>(reinterpret_cast<Bits>(pairs) << 16) >> 16; };
  sum += low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

// pointer += step. Left to itself, GCC keeps an offset for each use in an unrolled loop, until some are spilled.
FULLTILT_INLINE void advance(const float*& pointer, Index step) {
  pointer += step;
  asm("" : "+r"(pointer));
}

// A value that the compiler must keep in a register, rather than work out again at each use.
FULLTILT_INLINE Index held(Index value) {
  asm("" : "+r"(value));
  return value;
}

// On x86, fetches row[4 * stride + Offset] into the first-level cache, without a register for the address.
template <int Offset>
FULLTILT_INLINE void prefetch_four_rows_on([[maybe_unused]] const float* row, [[maybe_unused]] Index stride) {
#if defined(FULLTILT_IS_avx512) || defined(FULLTILT_IS_avx2)
  asm volatile("prefetcht0 %c2(%0,%1,4)" : : "r"(row), "r"(stride * sizeof(float)), "i"(Offset * sizeof(float)));
#endif
}

// For the end of a loop's body. If its jump touches a 32-byte boundary, processors from Skylake to Cascade Lake decode
// the body anew in every turn, which costs a matrix product a fifth of its speed.
FULLTILT_INLINE void align_jump() {
#if defined(FULLTILT_IS_avx512) || defined(FULLTILT_IS_avx2)
  asm volatile(".p2align 5,,20" : : : "cc");
#endif
}

// Lane i of the result is lane sources[i] of `value`. On AVX2, both must lie in the same half.
FULLTILT_INLINE Vec pick_lanes(Vec value, Ints sources) {
#if defined(FULLTILT_IS_avx512)
  return _mm512_maskz_permutexvar_ps(0xffff, reinterpret_cast<__m512i>(sources), value);
#elif defined(FULLTILT_IS_avx2)
  return _mm256_permutevar_ps(value, reinterpret_cast<__m256i>(sources));
#else
  Vec picked;
  for (int lane = 0; lane < kLanes; ++lane) picked[lane] = value[sources[lane]];
  return picked;
#endif
}

// A NaN in `a` stays, and one in `b` is ignored.
#if defined(FULLTILT_IS_avx2)
FULLTILT_INLINE Vec maximum(Vec a, Vec b) { return _mm256_max_ps(b, a); }
FULLTILT_INLINE Vec minimum(Vec a, Vec b) { return _mm256_min_ps(b, a); }
#else
FULLTILT_INLINE Vec maximum(Vec a, Vec b) { return b > a ? b : a; }
FULLTILT_INLINE Vec minimum(Vec a, Vec b) { return b < a ? b : a; }
#endif

// Whole vectors avoid the masked forms, which AMD's prefetchers ignore: a stream of them reads at half the speed.
FULLTILT_INLINE Vec load(const void* from, int count) { return count == kLanes ? load(from) : load_part(from, count); }
FULLTILT_INLINE void store(void* to, Vec value, int count) {
  count == kLanes ? store(to, value) : store_part(to, value, count);
}

// Alternates the lanes of `a` and `b`, starting from lane `First` of each.
template <int First, int... Lane>
FULLTILT_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(First + Lane / 2 + Lane % 2 * kLanes)...});
#endif
}

FULLTILT_INLINE void transpose(Vec (&square)[kLanes]) {
#if defined(FULLTILT_IS_avx2)  // its shuffles stay within a half, so the halves change places only once
  Vec pairs[8], quads[8];
  FULLTILT_UNROLL
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(square[i], square[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(square[i], square[i + 1]);
  }
  FULLTILT_UNROLL
  for (int i = 0; i < 8; i += 2) {
    const int from = i / 4 * 4 + i % 4 / 2;
    quads[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
    quads[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
  }
  FULLTILT_UNROLL
  for (int i = 0; i < 4; ++i) {
    square[i] = _mm256_insertf128_ps(quads[i], _mm256_castps256_ps128(quads[i + 4]), 1);
    square[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
#else
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  FULLTILT_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vec mixed[kLanes];
    FULLTILT_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(square[i], square[i + kLanes / 2], lanes);
      mixed[2 * i + 1] = interleave<kLanes / 2>(square[i], square[i + kLanes / 2], lanes);
    }
    FULLTILT_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = mixed[i];
  }
#endif
}

// Combines all lanes, in pairs that are half a vector apart.
template <class Combine>
FULLTILT_INLINE float reduce_lanes(Vec value, Combine combine) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  FULLTILT_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    value = combine(interleave<0>(value, value, lanes), interleave<kLanes / 2>(value, value, lanes));
  }
  return value[0];
}
FULLTILT_INLINE float sum_lanes(Vec value) {
  return reduce_lanes(value, [](Vec a, Vec b) { return a + b; });
}
FULLTILT_INLINE float largest_lane(Vec value) { return reduce_lanes(value, maximum); }

// Lane i of the result combines all lanes of rows[i]. That takes a quarter of the work of reducing each alone.
template <class Combine>
FULLTILT_INLINE Vec reduce_each(const Vec* rows, Combine combine) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  Vec mixed[kLanes];
  FULLTILT_UNROLL
  for (int i = 0; i < kLanes; ++i) mixed[i] = rows[i];
  FULLTILT_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    FULLTILT_UNROLL
    for (int i = 0; i < half; ++i) {
      const Vec a = mixed[i], b = mixed[i + half];
      mixed[i] = combine(interleave<0>(a, b, lanes), interleave<kLanes / 2>(a, b, lanes));
    }
  }
  return mixed[0];
}

// One lane for each of `count` bytes, and zeros after them.
FULLTILT_INLINE Ints load_bytes(const std::uint8_t* from, int count) {
  std::uint8_t __attribute__((vector_size(kLanes))) bytes{};
  count == kLanes ? std::memcpy(&bytes, from, kLanes) : std::memcpy(&bytes, from, count);
#if defined(FULLTILT_IS_avx2)
  return reinterpret_cast<Ints>(_mm256_cvtepu8_epi32(_mm_set1_epi64x(reinterpret_cast<long long>(bytes))));
#else
  return __builtin_convertvector(bytes, Ints);
#endif
}

using Shorts = std::uint16_t __attribute__((vector_size(2 * kLanes)));

// Between 16 bits in memory and the low half of each lane. Left to itself, GCC would move half a vector at a time.
FULLTILT_INLINE Ints load_shorts(const void* from) {
#if defined(FULLTILT_IS_avx2)
  return reinterpret_cast<Ints>(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
#else
  Shorts shorts;
  std::memcpy(&shorts, from, sizeof shorts);
  return __builtin_convertvector(shorts, Ints);
#endif
}

FULLTILT_INLINE void store_shorts(void* to, Ints values) {
  const Shorts shorts = __builtin_convertvector(values, Shorts);
  std::memcpy(to, &shorts, sizeof shorts);
}

// Calls visit(offset, lanes) for each vector's worth of `size` floats.
template <class Visit>
FULLTILT_INLINE void for_each_vector(Index size, Visit visit) {
  Index at = 0;
  for (; at + kLanes <= size; at += kLanes) visit(at, kLanes);
  if (at < size) visit(at, static_cast<int>(size - at) & (kLanes - 1));
}

// These two write whole vectors, so up to kLanes - 1 zeros may follow the `size` floats.
FULLTILT_INLINE void copy_padded(const float* from, float* to, Index size) {
  for_each_vector(size, [=](Index at, int lanes) FULLTILT_INLINE_LAMBDA { store(to + at, load(from + at, lanes)); });
}

FULLTILT_INLINE void zero_padded(float* to, Index size) {
  for (Index at = 0; at < size; at += kLanes) store(to + at, Vec{});
}

}  // namespace fulltilt::FULLTILT_ISA
