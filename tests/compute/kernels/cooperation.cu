#define FULL 0xffffffffu

// Each writes one row of `out` for each function that it tries.
__global__ void shuffles(int* out, double* wide, int width) {
  int t = threadIdx.y * blockDim.x + threadIdx.x, n = blockDim.x * blockDim.y;
  out[t] = __shfl_sync(FULL, t, 35, width);
  out[n + t] = __shfl_up_sync(FULL, t, 3, width);
  out[2 * n + t] = __shfl_down_sync(FULL, t, 3, width);
  out[3 * n + t] = __shfl_xor_sync(FULL, t, 5, width);
  if (t % 2 == 0) {
    out[4 * n + t] = __shfl_sync(0x55555555, t, 2);
  } else {
    out[4 * n + t] = __shfl_sync(0xaaaaaaaa, t, 7);
  }
  wide[t] = __shfl_xor_sync(FULL, t + 0.1, 1);
}

__global__ void votes(const int* in, unsigned* out) {
  int t = threadIdx.x, n = blockDim.x, value = in[t];
  out[t] = __ballot_sync(FULL, value);
  out[n + t] = __any_sync(FULL, value) != 0;
  out[2 * n + t] = __all_sync(FULL, value) != 0;
  out[3 * n + t] = __match_any_sync(FULL, value);
  out[4 * n + t] = __syncthreads_count(value);
  out[5 * n + t] = __syncthreads_and(value) != 0;
  out[6 * n + t] = __syncthreads_or(value) != 0;
}

__global__ void compact(const int* in, int* out, int* count, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, lane = threadIdx.x % 32;
  if (i >= n || in[i] <= 0) return;
  unsigned active = __activemask();
  int leader = __ffs(active) - 1, first;
  if (lane == leader) first = atomicAdd(count, __popc(active));
  out[__shfl_sync(active, first, leader) + __popc(active & ((1u << lane) - 1))] = in[i];
}

__global__ void reverse_some(int* values, int n) {
  __shared__ int copy[1024];
  int t = threadIdx.x;
  if (t >= n) return;
  copy[t] = values[blockIdx.x * n + t];
  __syncthreads();
  values[blockIdx.x * n + t] = copy[n - 1 - t];
}

__device__ unsigned int finished = 0;

// The last block to finish adds up what the others found.
__global__ void last_block_sums(const int* in, volatile int* partial, int* total) {
  __shared__ volatile int values[32];
  __shared__ bool is_last;
  int t = threadIdx.x, sum = in[blockIdx.x * 32 + t];
  for (int step = 16; step > 0; step /= 2) {
    values[t] = sum;
    __syncwarp();
    sum += values[t ^ step];
    __syncwarp();
  }
  if (t == 0) {
    partial[blockIdx.x] = sum;
    __threadfence();
    is_last = atomicInc(&finished, gridDim.x - 1) == gridDim.x - 1;
  }
  __syncthreads();
  if (is_last) {
    for (int i = t; i < gridDim.x; i += 32) atomicAdd(total, partial[i]);
  }
}

__global__ void atomics(int* ints, unsigned long long* big, float* single, double* twice) {
  __shared__ float subtotal;
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (threadIdx.x == 0) subtotal = 0;
  __syncthreads();
  atomicAdd(&ints[0], 2);
  atomicSub(&ints[1], 3);
  atomicMin(&ints[2], -i);
  atomicMax(&ints[3], i);
  atomicOr(&ints[4], 1 << i % 20);
  atomicAnd(&ints[5], ~(1 << i % 20));
  atomicXor(&ints[6], i);
  int old = ints[7], assumed;
  do {
    assumed = old;
    old = atomicCAS(&ints[7], assumed, assumed + 1);
  } while (old != assumed);
  atomicAdd(&ints[8], atomicExch(&ints[9], 1));
  atomicAdd(big, 1ull << 33);
  atomicAdd(twice, 0.25);
  atomicAdd(&subtotal, 0.5f);
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(single, subtotal);
}
