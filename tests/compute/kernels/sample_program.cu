// A whole program in the style of NVIDIA's samples, with a MEX gateway. No back end may stumble over its host code.
#include <cublas_v2.h>
#include <helper_cuda.h>
#include <math.h>
#include <stdint.h>
#include <sys/time.h>
#include <thrust/device_vector.h>

#include <algorithm>
#include <limits>
#include <string>

#include "mex.h"
using namespace cv;
using std::cout;

#define N 1024
#define T float
#define BOTH __host__ __device__
#define INLINE BOTH inline
#define ALIGN(n) __align__(n)
#define LOG(text) std::cout << text << std::endl

enum { RADIUS = 1, WIDTH = 2 * RADIUS + 1 };
__constant__ float mask[WIDTH];
const int BYTES = 8;
const std::string title = "it's {";
StopWatchInterface* timer = NULL;

struct ALIGN(BYTES) Scale {
  float by;
  INLINE float of(float x) const { return by * x; }
  void print() { LOG(by); }
};

class Timer {
 public:
  Timer();
  cudaEvent_t start;
};
Timer::Timer() : start{0} {}

template <int THREADS>
__global__ void __launch_bounds__(THREADS, 2) weigh(float out[][WIDTH], dim3 size) {
  const Scale scale = {float(M_SQRT2 * M_SQRT1_2) * size.z};
  out[1][threadIdx.x] = std::min(scale.of(mask[threadIdx.x]), std::numeric_limits<float>::max()) + (UINT8_MAX - 255);
}

void mexFunction(int nlhs, mxArray* plhs[], int nrhs, mxArray const* prhs[]) { weigh<3><<<1, 3>>>(0, dim3()); }
int main() try { LOG(title); } catch (...) {
}
