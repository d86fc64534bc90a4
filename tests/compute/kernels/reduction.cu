template <typename T>
struct SharedMemory {
  __device__ inline operator T*() {
    extern __shared__ __align__(8) unsigned char memory[];
    return (T*)memory;
  }
};

template <typename T>
__global__ void tree_sum(const T* in, T* sums, unsigned int n) {
  T* sdata = SharedMemory<T>();
  unsigned int tid = threadIdx.x;
  unsigned int i = blockIdx.x * (blockDim.x * 2) + threadIdx.x;
  T sum = (i < n) ? in[i] : 0;
  if (i + blockDim.x < n) sum += in[i + blockDim.x];
  sdata[tid] = sum;
  __syncthreads();
  for (unsigned int s = blockDim.x / 2; s > 0; s >>= 1) {
    if (tid < s) sdata[tid] += sdata[tid + s];
    __syncthreads();
  }
  if (tid == 0) sums[blockIdx.x] = sdata[0];
}

template __global__ void tree_sum<double>(const double*, double*, unsigned int);

template <typename T>
__forceinline__ __device__ T warp_sum(T value) {
  for (int offset = warpSize / 2; offset > 0; offset /= 2) value += __shfl_down_sync(0xffffffff, value, offset);
  return value;
}

template <typename T>
__inline__ __device__ T block_sum(T value) {
  static __shared__ T partial[32];
  int lane = threadIdx.x % warpSize, warp = threadIdx.x / warpSize;
  value = warp_sum(value);
  if (lane == 0) partial[warp] = value;
  __syncthreads();
  value = (threadIdx.x < blockDim.x / warpSize) ? partial[lane] : 0;
  if (warp == 0) value = warp_sum(value);
  return value;
}

extern "C" __global__ void shuffle_sum(const float* in, float* total, int n) {
  float sum = 0;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) sum += in[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) atomicAdd(total, sum);
}
