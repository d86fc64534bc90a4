// <cuda_fp16.h>.
#pragma once

#define FULLTILT_WORD half
#define FULLTILT_ONE __half
#define FULLTILT_TWO __half2
#define FULLTILT_RAW __half_raw
#define FULLTILT_RAW_TWO __half2_raw
#define FULLTILT_EXPONENT_BITS 5
#include "float16.h"

using half = __half;
using half2 = __half2;
using nv_half = __half;
using nv_half2 = __half2;
using __nv_half = __half;
using __nv_half2 = __half2;

#define CUDART_ZERO_FP16 __ushort_as_half(0)
#define CUDART_NEG_ZERO_FP16 __ushort_as_half(0x8000)
#define CUDART_ONE_FP16 __half(1)
#define CUDART_MIN_DENORM_FP16 __ushort_as_half(1)
#define CUDART_MAX_NORMAL_FP16 __ushort_as_half(0x7bff)
#define CUDART_INF_FP16 __half(INFINITY)
#define CUDART_NAN_FP16 __half(NAN)
