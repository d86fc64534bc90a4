#define RADIUS 1
#define BLOCK 8

__constant__ float weights[2 * RADIUS + 1][2 * RADIUS + 1];

__device__ int clamp(int x, int low, int high) { return max(low, min(x, high)); }

__global__ void stencil(const float* in, float* out, int height, int width) {
  __shared__ float tile[BLOCK + 2 * RADIUS][BLOCK + 2 * RADIUS];
  int top = blockIdx.y * BLOCK, left = blockIdx.x * BLOCK;
  for (int y = threadIdx.y; y < BLOCK + 2 * RADIUS; y += BLOCK)
    for (int x = threadIdx.x; x < BLOCK + 2 * RADIUS; x += BLOCK)
      tile[y][x] = __ldg(&in[clamp(top + y - RADIUS, 0, height - 1) * width + clamp(left + x - RADIUS, 0, width - 1)]);
  __syncthreads();
  int row = top + threadIdx.y, col = left + threadIdx.x;
  if (row >= height || col >= width) return;
  float sum = 0;
  for (int y = 0; y <= 2 * RADIUS; y++)
    for (int x = 0; x <= 2 * RADIUS; x++) sum += weights[y][x] * tile[threadIdx.y + y][threadIdx.x + x];
  out[row * width + col] = sum;
}
