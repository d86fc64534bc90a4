// A float of 16 bits, a pair of them, and their functions. half.h and bfloat16.h each name the types and include this.
#include "atomics.h"
#include "entry.h"
#include "rounding.h"
#include "warps.h"

#define ONE FULLTILT_ONE
#define TWO FULLTILT_TWO
#define FORMAT fulltilt::Format<FULLTILT_EXPONENT_BITS>
#define JOIN(a, b, c) a##b##c
#define EXPAND_AND_JOIN(a, b, c) JOIN(a, b, c)
#define NAMED(before, after) EXPAND_AND_JOIN(before, FULLTILT_WORD, after)  // __float2half_rn, __float2bfloat16_rn
// A template gives way to a function that the user's file defines for older GPUs.
#define FUNCTION          \
  template <class = void> \
  inline

struct FULLTILT_RAW {
  unsigned short x;
};

struct alignas(4) FULLTILT_RAW_TWO {
  unsigned short x, y;
};

struct ONE {
  ONE() = default;
  constexpr ONE(FULLTILT_RAW raw) : __x(raw.x) {}

  template <class T, std::enable_if_t<std::is_arithmetic_v<T> || std::is_enum_v<T>, int> = 0>
  ONE(T value) : __x(FORMAT::narrow(value)) {}

  // From the other float of 16 bits.
  template <class T, class = decltype(T::__x)>
  explicit ONE(T other) : ONE(float(other)) {}

  constexpr operator FULLTILT_RAW() const { return {__x}; }

  // A volatile one can only be read and written as its raw type.
  operator FULLTILT_RAW() const volatile { return {__x}; }

  template <class T, std::enable_if_t<std::is_same_v<T, FULLTILT_RAW>, int> = 0>
  void operator=(T raw) volatile {
    __x = raw.x;
  }

  template <class T, std::enable_if_t<std::is_same_v<T, FULLTILT_RAW>, int> = 0>
  ONE& operator=(T raw) {
    return *this = ONE(raw);
  }

  operator float() const { return FORMAT::widen(__x); }

  template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
  explicit operator T() const {
    if constexpr (std::is_same_v<T, bool>) return (__x & ~FORMAT::kSign) != 0;
    return fulltilt::saturate<T>(FORMAT::widen(__x), std::numeric_limits<T>::min(), std::numeric_limits<T>::max());
  }

  unsigned short __x;
};

struct alignas(4) TWO {
  TWO() = default;
  constexpr TWO(ONE low, ONE high) : x(low), y(high) {}
  constexpr TWO(FULLTILT_RAW_TWO raw) : x(FULLTILT_RAW{raw.x}), y(FULLTILT_RAW{raw.y}) {}
  constexpr operator FULLTILT_RAW_TWO() const { return {x.__x, y.__x}; }

  ONE x, y;
};

namespace fulltilt {
template <>
inline constexpr char kKind<ONE> = FULLTILT_EXPONENT_BITS == 8 ? 'b' : 'f';
template <>
inline constexpr bool kFitsShuffle<ONE> = true;
template <>
inline constexpr bool kFitsShuffle<TWO> = true;
}  // namespace fulltilt

// Conversions.

#define FROM_NUMBER(From, before, mode, rounding)                             \
  FUNCTION ONE NAMED(before, mode)(From value) {                              \
    return FULLTILT_RAW{FORMAT::narrow(value, fulltilt::Rounding::rounding)}; \
  }
#define WITH_INTEGER(Integer, name, mode, rounding, to_whole) \
  FROM_NUMBER(Integer, __##name##2, mode, rounding)           \
  FUNCTION Integer NAMED(__, 2##name##mode)(ONE value) { return static_cast<Integer>(ONE(to_whole(float(value)))); }
#define CONVERSIONS(mode, rounding, to_whole)                    \
  FROM_NUMBER(float, __float2, mode, rounding)                   \
  WITH_INTEGER(short, short, mode, rounding, to_whole)           \
  WITH_INTEGER(unsigned short, ushort, mode, rounding, to_whole) \
  WITH_INTEGER(int, int, mode, rounding, to_whole)               \
  WITH_INTEGER(unsigned, uint, mode, rounding, to_whole)         \
  WITH_INTEGER(long long, ll, mode, rounding, to_whole)          \
  WITH_INTEGER(unsigned long long, ull, mode, rounding, to_whole)

CONVERSIONS(_rn, kNearest, rintf)
CONVERSIONS(_rz, kToZero, truncf)
CONVERSIONS(_ru, kUp, ceilf)
CONVERSIONS(_rd, kDown, floorf)
FROM_NUMBER(float, __float2, , kNearest)
FROM_NUMBER(double, __double2, , kNearest)
FUNCTION float NAMED(__, 2float)(ONE value) { return value; }
FUNCTION signed char NAMED(__, 2char_rz)(ONE value) { return static_cast<signed char>(value); }
FUNCTION unsigned char NAMED(__, 2uchar_rz)(ONE value) { return static_cast<unsigned char>(value); }
FUNCTION short NAMED(__, _as_short)(ONE value) { return value.__x; }
FUNCTION unsigned short NAMED(__, _as_ushort)(ONE value) { return value.__x; }
FUNCTION ONE NAMED(__short_as_, )(short bits) { return FULLTILT_RAW{uint16_t(bits)}; }
FUNCTION ONE NAMED(__ushort_as_, )(unsigned short bits) { return FULLTILT_RAW{bits}; }

// Making pairs, and taking them apart.

FUNCTION TWO NAMED(make_, 2)(ONE low, ONE high) { return {low, high}; }
FUNCTION TWO NAMED(__halves2, 2)(ONE low, ONE high) { return {low, high}; }
FUNCTION TWO EXPAND_AND_JOIN(NAMED(__, 2), FULLTILT_WORD, 2)(ONE both) { return {both, both}; }
FUNCTION TWO NAMED(__float2, 2_rn)(float both) { return {both, both}; }
FUNCTION TWO NAMED(__floats2, 2_rn)(float low, float high) { return {low, high}; }
FUNCTION TWO NAMED(__float22, 2_rn)(float2 pair) { return {pair.x, pair.y}; }
FUNCTION float2 NAMED(__, 22float2)(TWO pair) { return {pair.x, pair.y}; }
FUNCTION float __low2float(TWO pair) { return pair.x; }
FUNCTION float __high2float(TWO pair) { return pair.y; }
FUNCTION ONE NAMED(__low2, )(TWO pair) { return pair.x; }
FUNCTION ONE NAMED(__high2, )(TWO pair) { return pair.y; }
FUNCTION TWO NAMED(__low2, 2)(TWO pair) { return {pair.x, pair.x}; }
FUNCTION TWO NAMED(__high2, 2)(TWO pair) { return {pair.y, pair.y}; }
FUNCTION TWO NAMED(__lows2, 2)(TWO a, TWO b) { return {a.x, b.x}; }
FUNCTION TWO NAMED(__highs2, 2)(TWO a, TWO b) { return {a.y, b.y}; }
FUNCTION TWO __lowhigh2highlow(TWO pair) { return {pair.y, pair.x}; }

// Arithmetic. A float has over twice the digits, so rounding its result again gives the correctly rounded one.

#define UNARY(name, pair_name, result) \
  FUNCTION ONE name(ONE value) {       \
    const double a = float(value);     \
    return result;                     \
  }                                    \
  FUNCTION TWO pair_name(TWO a) { return {name(a.x), name(a.y)}; }
#define BINARY(name, pair_name, result)    \
  FUNCTION ONE name(ONE left, ONE right) { \
    const float a = left, b = right;       \
    return result;                         \
  }                                        \
  FUNCTION TWO pair_name(TWO a, TWO b) { return {name(a.x, b.x), name(a.y, b.y)}; }
#define FUSED(suffix, result)                                              \
  FUNCTION ONE __hfma##suffix(ONE a, ONE b, ONE c) {                       \
    const double sum = fulltilt::fused(float(a), float(b), float(c));      \
    return result;                                                         \
  }                                                                        \
  FUNCTION TWO __hfma2##suffix(TWO a, TWO b, TWO c) {                      \
    return {__hfma##suffix(a.x, b.x, c.x), __hfma##suffix(a.y, b.y, c.y)}; \
  }
#define ARITHMETIC(name, symbol)            \
  BINARY(name, name##2, a symbol b)         \
  BINARY(name##_rn, name##2_rn, a symbol b) \
  BINARY(name##_sat, name##2_sat, __saturatef(a symbol b))
#define MATHS(name, result) UNARY(h##name, h2##name, result)

ARITHMETIC(__hadd, +)
ARITHMETIC(__hsub, -)
ARITHMETIC(__hmul, *)
BINARY(__hdiv, __h2div, a / b)
// For these, -0 is less than +0.
BINARY(__hmax, __hmax2, a == b && !signbit(a) ? a : fulltilt::greatest(a, b))
BINARY(__hmin, __hmin2, a == b && signbit(a) ? a : fulltilt::least(a, b))
BINARY(__hmax_nan, __hmax2_nan, isunordered(a, b) ? ONE(NAN) : __hmax(left, right))
BINARY(__hmin_nan, __hmin2_nan, isunordered(a, b) ? ONE(NAN) : __hmin(left, right))
FUSED(, sum)
FUSED(_sat, sum > 0 ? fulltilt::least(sum, 1.0) : 0.0)
FUSED(_relu, sum <= 0 ? 0.0 : sum)
UNARY(__hneg, __hneg2, float(-a))
UNARY(__habs, __habs2, float(fabs(a)))
MATHS(ceil, ceil(a))
MATHS(floor, floor(a))
MATHS(rint, rint(a))
MATHS(trunc, trunc(a))
MATHS(sqrt, sqrt(a))
MATHS(rcp, 1 / a)
MATHS(exp, exp(a))
MATHS(exp2, exp2(a))
MATHS(log, log(a))
MATHS(log2, log2(a))
MATHS(log10, log10(a))
MATHS(sin, sin(a))
MATHS(cos, cos(a))
MATHS(tanh, tanh(a))
MATHS(tanh_approx, tanh(a))
MATHS(rsqrt, rsqrt(a))
MATHS(exp10, exp10(a))

FUNCTION TWO __hcmadd(TWO a, TWO b, TWO c) {
  return {__hfma(__hneg(a.y), b.y, __hfma(a.x, b.x, c.x)), __hfma(a.y, b.x, __hfma(a.x, b.y, c.y))};
}

#define OPERATOR(T, symbol, name)                                           \
  FUNCTION T operator symbol(const T& a, const T& b) { return name(a, b); } \
  FUNCTION T& operator symbol## = (T & a, const T& b) { return a = name(a, b); }
#define STEP(T, symbol, update, one)                         \
  FUNCTION T& operator symbol(T& a) { return a update one; } \
  FUNCTION T operator symbol(T& a, int) {                    \
    const T old = a;                                         \
    symbol a;                                                \
    return old;                                              \
  }
#define OPERATORS(T, suffix, divide, one)                                                           \
  OPERATOR(T, +, __hadd##suffix)                                                                    \
  OPERATOR(T, -, __hsub##suffix)                                                                    \
  OPERATOR(T, *, __hmul##suffix)                                                                    \
  OPERATOR(T, /, divide)                                                                            \
  STEP(T, ++, +=, one)                                                                              \
  STEP(T, --, -=, one)                                                                              \
  FUNCTION T operator+(const T& a) { return a; }                                                    \
  FUNCTION T operator-(const T& a) { return __hneg##suffix(a); }                                    \
  FUNCTION T atomicAdd(T* address, T value) {                                                       \
    return fulltilt::update_atomically(address, [=](T old) { return __hadd##suffix(old, value); }); \
  }

OPERATORS(ONE, , __hdiv, ONE(1))
OPERATORS(TWO, 2, __h2div, TWO(1, 1))

// Comparisons. Those whose names end in `u` also hold when either side is NaN.

#define COMPARISON(name, result)                                                                   \
  FUNCTION bool __h##name(ONE left, ONE right) {                                                   \
    const float a = left, b = right;                                                               \
    return result;                                                                                 \
  }                                                                                                \
  FUNCTION TWO __h##name##2(TWO a, TWO b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; }   \
  FUNCTION bool __hb##name##2(TWO a, TWO b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); } \
  FUNCTION unsigned __h##name##2_mask(TWO a, TWO b) {                                              \
    return __h##name(a.x, b.x) * 0xffffu | __h##name(a.y, b.y) * 0xffff0000u;                      \
  }
#define COMPARISONS(name, symbol, as_operator)                                                 \
  COMPARISON(name, !isunordered(a, b) && a symbol b)                                           \
  COMPARISON(name##u, isunordered(a, b) || a symbol b)                                         \
  FUNCTION bool operator symbol(const ONE& a, const ONE& b) { return __h##as_operator(a, b); } \
  FUNCTION bool operator symbol(const TWO& a, const TWO& b) { return __hb##as_operator##2(a, b); }

COMPARISONS(eq, ==, eq)
COMPARISONS(ne, !=, neu)
COMPARISONS(lt, <, lt)
COMPARISONS(le, <=, le)
COMPARISONS(gt, >, gt)
COMPARISONS(ge, >=, ge)
FUNCTION bool __hisnan(ONE a) { return isnan(float(a)); }
FUNCTION TWO __hisnan2(TWO a) { return {__hisnan(a.x), __hisnan(a.y)}; }
FUNCTION int __hisinf(ONE a) { return (float(a) == INFINITY) - (float(a) == -INFINITY); }

#undef ONE
#undef TWO
#undef FORMAT
#undef JOIN
#undef EXPAND_AND_JOIN
#undef NAMED
#undef FUNCTION
#undef FROM_NUMBER
#undef WITH_INTEGER
#undef CONVERSIONS
#undef UNARY
#undef BINARY
#undef FUSED
#undef ARITHMETIC
#undef MATHS
#undef OPERATOR
#undef STEP
#undef OPERATORS
#undef COMPARISON
#undef COMPARISONS
#undef FULLTILT_WORD
#undef FULLTILT_ONE
#undef FULLTILT_TWO
#undef FULLTILT_RAW
#undef FULLTILT_RAW_TWO
#undef FULLTILT_EXPONENT_BITS
