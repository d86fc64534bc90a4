// A whole program, as a first lesson in CUDA has it.
#include <cuda_runtime.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>

#include <iostream>
#include <vector>

#define CHECK(call)                                             \
  do {                                                          \
    cudaError_t status = (call);                                \
    if (status != cudaSuccess) puts(cudaGetErrorString(status)); \
  } while (0)

__global__ void vector_add(const float* a, const float* b, float* c, int n) {
  int i = blockDim.x * blockIdx.x + threadIdx.x;
  if (i < n) c[i] = a[i] + b[i];
}

#ifndef __CUDACC_RTC__
using namespace std;

cudaEvent_t i;  // named like a variable of the kernel

static float* upload(const vector<float>& values) {
  float* copy;
  CHECK(cudaMalloc(&copy, values.size() * sizeof(float)));
  CHECK(cudaMemcpy(copy, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice));
  return copy;
}

int main() {
  vector<float> ones(1000, 1.f);
  vector_add<<<4, 256>>>(upload(ones), upload(ones), upload(ones), 1000);
  CHECK(cudaDeviceSynchronize());
  cout << "done" << endl;
}
#endif
