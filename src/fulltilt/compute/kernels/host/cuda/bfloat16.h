// <cuda_bf16.h>.
#pragma once

#define FULLTILT_WORD bfloat16
#define FULLTILT_ONE __nv_bfloat16
#define FULLTILT_TWO __nv_bfloat162
#define FULLTILT_RAW __nv_bfloat16_raw
#define FULLTILT_RAW_TWO __nv_bfloat162_raw
#define FULLTILT_EXPONENT_BITS 8
#include "float16.h"

using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

#define CUDART_ZERO_BF16 __ushort_as_bfloat16(0)
#define CUDART_NEG_ZERO_BF16 __ushort_as_bfloat16(0x8000)
#define CUDART_ONE_BF16 __nv_bfloat16(1)
#define CUDART_MIN_DENORM_BF16 __ushort_as_bfloat16(1)
#define CUDART_MAX_NORMAL_BF16 __ushort_as_bfloat16(0x7f7f)
#define CUDART_INF_BF16 __nv_bfloat16(INFINITY)
#define CUDART_NAN_BF16 __nv_bfloat16(NAN)
