// What CUDA has beyond <math.h>. Its fast, approximate intrinsics are the accurate functions here.
#pragma once

#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#include <type_traits>

#define CUDART_INF_F INFINITY
#define CUDART_INF double(INFINITY)
#define CUDART_NAN_F NAN
#define CUDART_NAN double(NAN)
#define CUDART_PI_F float(M_PI)
#define CUDART_PI M_PI

namespace fulltilt {

template <class To, class From>
To reinterpret(From value) {
  return __builtin_bit_cast(To, value);
}

// Keeps an operation from being fused with its neighbours.
template <class T>
T rounded(T value) {
  volatile T stored = value;
  return stored;
}

template <class T>
T saturate(double whole, T least, T most) {
  return whole != whole ? 0 : whole <= double(least) ? least : whole >= double(most) ? most : T(whole);
}

// Unlike the library's fmin and fmax, these can be inlined and vectorised.
template <class T>
T least(T a, T b) {
  return a < b || b != b ? a : b;
}

template <class T>
T greatest(T a, T b) {
  return a > b || b != b ? a : b;
}

inline double sin_pi(double x) {
  const double reduced = remainder(x, 2);
  return sin(M_PI * (fabs(reduced) > 0.5 ? copysign(1, reduced) - reduced : reduced));
}

inline double cos_pi(double x) { return sin(M_PI * (0.5 - fabs(remainder(x, 2)))); }

// Some C libraries declare these names too, so the macros below choose ours.
#define FULLTILT_BOTH_PRECISIONS(name, result)                        \
  inline double name(double x) { return result; }                     \
  inline float name(float x) { return result; }                       \
  inline float name##f(float x) { return result; }                    \
  template <class T, class = std::enable_if_t<std::is_integral_v<T>>> \
  double name(T x) {                                                  \
    return name(double(x));                                           \
  }

}  // namespace fulltilt

FULLTILT_BOTH_PRECISIONS(cuda_rsqrt, 1 / sqrt(x))
FULLTILT_BOTH_PRECISIONS(cuda_sinpi, fulltilt::sin_pi(x))
FULLTILT_BOTH_PRECISIONS(cuda_cospi, fulltilt::cos_pi(x))
FULLTILT_BOTH_PRECISIONS(cuda_exp10, pow(10.0, double(x)))
FULLTILT_BOTH_PRECISIONS(rcbrt, 1 / cbrt(x))
FULLTILT_BOTH_PRECISIONS(normcdf, erfc(-x* M_SQRT1_2) / 2)
inline void cuda_sincos(double x, double* sine, double* cosine) { *sine = sin(x), *cosine = cos(x); }
inline void cuda_sincos(float x, float* sine, float* cosine) { *sine = sinf(x), *cosine = cosf(x); }
inline void sincospi(double x, double* sine, double* cosine) { *sine = cuda_sinpi(x), *cosine = cuda_cospi(x); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = cuda_sinpi(x), *cosine = cuda_cospi(x); }
inline float cuda_fminf(float a, float b) { return fulltilt::least(a, b); }
inline float cuda_fmaxf(float a, float b) { return fulltilt::greatest(a, b); }
inline float rhypotf(float x, float y) { return 1 / hypotf(x, y); }
inline float norm3df(float x, float y, float z) { return sqrt(double(x) * x + double(y) * y + double(z) * z); }
inline float rnorm3df(float x, float y, float z) { return 1 / norm3df(x, y, z); }
inline float fdividef(float x, float y) { return x / y; }
inline float __saturatef(float x) { return x > 0 ? (x < 1 ? x : 1) : 0; }
inline float cuda_fast_powf(float x, float y) { return x < 0 ? NAN : powf(x, y); }

namespace std {
using ::cuda_fmaxf;
using ::cuda_fminf;
}  // namespace std

#define rsqrt cuda_rsqrt
#define rsqrtf cuda_rsqrtf
#define sinpi cuda_sinpi
#define sinpif cuda_sinpif
#define cospi cuda_cospi
#define cospif cuda_cospif
#define exp10 cuda_exp10
#define exp10f cuda_exp10f
#define sincos cuda_sincos
#define sincosf cuda_sincos
#define fminf cuda_fminf
#define fmaxf cuda_fmaxf
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf
#define __powf cuda_fast_powf
#define __fdividef fdividef

#define FULLTILT_MIN_MAX(Result, A, B)                                  \
  inline Result min(A a, B b) { return fulltilt::least<Result>(a, b); } \
  inline Result max(A a, B b) { return fulltilt::greatest<Result>(a, b); }
#define FULLTILT_MIN_MAX_MIXED(Narrow, Wide) \
  FULLTILT_MIN_MAX(Narrow, Narrow, Narrow)   \
  FULLTILT_MIN_MAX(Wide, Wide, Wide)         \
  FULLTILT_MIN_MAX(Wide, Narrow, Wide)       \
  FULLTILT_MIN_MAX(Wide, Wide, Narrow)

FULLTILT_MIN_MAX_MIXED(int, unsigned)
FULLTILT_MIN_MAX_MIXED(long, unsigned long)
FULLTILT_MIN_MAX_MIXED(long long, unsigned long long)
FULLTILT_MIN_MAX_MIXED(float, double)
inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }
inline long long llmin(long long a, long long b) { return min(a, b); }
inline long long llmax(long long a, long long b) { return max(a, b); }
inline unsigned long long ullmin(unsigned long long a, unsigned long long b) { return min(a, b); }
inline unsigned long long ullmax(unsigned long long a, unsigned long long b) { return max(a, b); }

#define FULLTILT_ROUNDED(letter, T)                                                             \
  inline T __##letter##add_rn(T a, T b) { return fulltilt::rounded(a) + fulltilt::rounded(b); } \
  inline T __##letter##sub_rn(T a, T b) { return fulltilt::rounded(a) - fulltilt::rounded(b); } \
  inline T __##letter##mul_rn(T a, T b) { return fulltilt::rounded(a * b); }                    \
  inline T __##letter##div_rn(T a, T b) { return a / b; }                                       \
  inline T __##letter##rcp_rn(T a) { return 1 / a; }                                            \
  inline T __##letter##sqrt_rn(T a) { return sqrt(a); }

FULLTILT_ROUNDED(f, float)
FULLTILT_ROUNDED(d, double)
inline float __frsqrt_rn(float x) { return 1 / sqrt(double(x)); }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }

#define FULLTILT_TO_INTEGER(From, name, To, least, most)                                             \
  inline To __##From##2##name##_rn(From x) { return fulltilt::saturate<To>(rint(x), least, most); }  \
  inline To __##From##2##name##_rz(From x) { return fulltilt::saturate<To>(trunc(x), least, most); } \
  inline To __##From##2##name##_ru(From x) { return fulltilt::saturate<To>(ceil(x), least, most); }  \
  inline To __##From##2##name##_rd(From x) { return fulltilt::saturate<To>(floor(x), least, most); } \
  inline From __##name##2##From##_rn(To x) { return x; }
#define FULLTILT_CONVERSIONS(From)                               \
  FULLTILT_TO_INTEGER(From, int, int, INT_MIN, INT_MAX)          \
  FULLTILT_TO_INTEGER(From, uint, unsigned, 0, UINT_MAX)         \
  FULLTILT_TO_INTEGER(From, ll, long long, LLONG_MIN, LLONG_MAX) \
  FULLTILT_TO_INTEGER(From, ull, unsigned long long, 0, ULLONG_MAX)

FULLTILT_CONVERSIONS(float)
FULLTILT_CONVERSIONS(double)
inline float __double2float_rn(double x) { return x; }
inline int __float_as_int(float x) { return fulltilt::reinterpret<int>(x); }
inline unsigned __float_as_uint(float x) { return fulltilt::reinterpret<unsigned>(x); }
inline float __int_as_float(int x) { return fulltilt::reinterpret<float>(x); }
inline float __uint_as_float(unsigned x) { return fulltilt::reinterpret<float>(x); }
inline long long __double_as_longlong(double x) { return fulltilt::reinterpret<long long>(x); }
inline double __longlong_as_double(long long x) { return fulltilt::reinterpret<double>(x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) { return __longlong_as_double(uint64_t(high) << 32 | unsigned(low)); }
