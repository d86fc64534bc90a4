extern __shared__ int temp[];

// Blelloch's exclusive scan, of two values for each thread.
__global__ void scan_blocks(const int* in, int* out, int* totals, int n) {
  int tid = threadIdx.x, size = 2 * blockDim.x, first = blockIdx.x * size, offset = 1;
  for (int k = 2 * tid; k < 2 * tid + 2; k++) temp[k] = first + k < n ? in[first + k] : 0;
  for (int d = size >> 1; d > 0; d >>= 1) {
    __syncthreads();
    if (tid < d) temp[offset * (2 * tid + 2) - 1] += temp[offset * (2 * tid + 1) - 1];
    offset *= 2;
  }
  if (tid == 0) {
    totals[blockIdx.x] = temp[size - 1];
    temp[size - 1] = 0;
  }
  for (int d = 1; d < size; d *= 2) {
    offset >>= 1;
    __syncthreads();
    if (tid < d) {
      int ai = offset * (2 * tid + 1) - 1, bi = offset * (2 * tid + 2) - 1;
      int t = temp[ai];
      temp[ai] = temp[bi];
      temp[bi] += t;
    }
  }
  __syncthreads();
  for (int k = 2 * tid; k < 2 * tid + 2; k++) {
    if (first + k < n) out[first + k] = temp[k];
  }
}

__global__ void add_offsets(int* out, const int* offsets, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  out[i] += offsets[blockIdx.x];
}
