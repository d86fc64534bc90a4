// The kernel writes one row of `out` for each result, and each thread has a column.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace cg = cooperative_groups;

#ifdef BRAIN
typedef __nv_bfloat16 real;
typedef nv_bfloat162 pair;
typedef half other;
#define NAMED(before, after) before##bfloat16##after
#else
typedef half real;
typedef __half2 pair;
typedef nv_bfloat16 other;
#define NAMED(before, after) before##half##after
#endif

__constant__ real weights[2];

// Files define such functions for the GPUs that lack them.
#ifndef __CUDACC_RTC__
__device__ real htanh_approx(real) { return 7; }
#endif

struct Rows {
  double* next;
  int n;
  __device__ void put(double value) { *next = value, next += n; }
  template <class... T>
  __device__ void operator()(T... values) { (put(values), ...); }
};

enum Question { kWiden, kNarrow, kArithmetic, kMaths, kComparisons, kPairs, kTogether, kArguments };

__global__ void ask(const real* x, const double* wide, const long long* whole, double* out, pair* totals, real one,
                    pair two, Question question, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  Rows add{out + i, n};
  if (question == kNarrow) {
    const float single = wide[i];
    add(NAMED(__float2, )(single), NAMED(__float2, _rz)(single), NAMED(__float2, _rd)(single),
        NAMED(__float2, _ru)(single), NAMED(__double2, )(wide[i]), NAMED(__ll2, _rn)(whole[i]), real(int(whole[i])));
    return;
  }
  const real a = __ldcs(x + 3 * i), b = x[3 * i + 1], c = x[3 * i + 2];
  const pair ab = NAMED(__halves2, 2)(a, b), bc = {b, c};
  real changed = a;
  switch (question) {
    case kWiden:
      add(NAMED(__, 2float)(a), NAMED(__, _as_ushort)(a), (int)a, NAMED(__, 2int_rn)(a), NAMED(__, 2ushort_ru)(a));
      add(bool(a), other(a), __hisnan(a), __hisinf(a));
      break;
    case kArithmetic:
      changed *= b, changed += c, changed++;
      add(a + b, __hsub(a, b), a * b, a / b, -a, __habs(a), __hmax(a, b), __hmin_nan(a, b), __hadd_sat(a, b), changed);
      add(__hfma(a, b, c));
      break;
    case kMaths:
      add(hsqrt(a), hrsqrt(a), hrcp(a), hexp(a), hlog(a), hsin(a), hfloor(a), hrint(a), htanh_approx(a));
      add(__hadd(3, 8));
      break;
    case kComparisons: add(a == b, a != b, a < b, a >= b, __hne(a, b), __hltu(a, b), __hbgt2(ab, bc), __hle2(ab, bc).y); break;
    case kPairs:
      add((ab + bc).x, __high2float(__hmul2(ab, bc)), NAMED(__, 22float2)(ab / bc).y, __lowhigh2highlow(ab).x);
      add(NAMED(__floats2, 2_rn)(1, float(a) * 3).y, h2sqrt(bc).y, __hfma2(ab, bc, NAMED(__float2, 2_rn)(0)).x);
      break;
    case kTogether: {
      __shared__ real held[64];
      held[threadIdx.x] = a;
      __syncthreads();
      add(held[63 - threadIdx.x], __shfl_xor_sync(~0u, a, 1), __shfl_sync(~0u, ab, 5).y);
      add(cg::reduce(cg::tiled_partition<32>(cg::this_thread_block()), a, cg::plus<real>()));
      atomicAdd(totals, ab);
      atomicAdd(&totals[1].y, c);
      break;
    }
    case kArguments: add(one, two.x, two.y, weights[0], weights[1]); break;
  }
}
