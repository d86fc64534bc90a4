__global__ void indices(unsigned* out) {
  unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  unsigned* own = out + 6 * (block * blockDim.x * blockDim.y * blockDim.z + thread);
  own[0] += blockIdx.z, own[1] += blockIdx.y, own[2] += blockIdx.x;
  own[3] += threadIdx.z, own[4] += threadIdx.y, own[5] += threadIdx.x;
}

inline __host__ __device__ float3 operator*(float3 a, float s) { return make_float3(a.x * s, a.y * s, a.z * s); }

static __global__ void vectors(const float4* in, float3* out, uchar4* bytes, float3 shift, double scale, bool flip) {
  float4 v = in[threadIdx.x];
  out[threadIdx.x] = make_float3(v.x + shift.x, v.y + shift.y, v.z + shift.z) * (flip ? -scale : scale);
  bytes[threadIdx.x] = make_uchar4(threadIdx.x, sizeof(float3), alignof(float4), alignof(short2));
}

namespace shapes {

enum Sign { kPlus = 1, kMinus = -1 };
constexpr int kDegree = 1 << 1;
typedef float (*Function)(float);

template <class T, int N = kDegree>
struct Polynomial {
  T terms[N + 1];
  int calls;
  __device__ explicit Polynomial(T first) : terms{first, 2, 3}, calls(0) {}
  __device__ T operator()(T x) const;
};

template <class T, int N>
__device__ T Polynomial<T, N>::operator()(T x) const {
  T sum = 0;
  for (int i = N; i >= 0; --i) sum = sum * x + terms[i];
  return sum;
}

template <int N>
__device__ int factorial() {
  return N * factorial<N - 1>();
}

template <>
__device__ int factorial<0>() {
  return 1;
}

__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__device__ float halve(float x) { return x / 2; }
__device__ const float table[] = {10, 20, 30};

template <class T, int N>
__global__ void evaluate(T* values) {
  auto signed_as = [=](T x) { return threadIdx.x % 2 ? kMinus * x : kPlus * x; };
  Function function = halve;
  T& own = values[threadIdx.x];
  own = signed_as(Polynomial<T>(1)(own)) + factorial<N>() + fibonacci(7) + function(table[threadIdx.x % 3]);
}

template __global__ void evaluate<double, 4>(double*);

}  // namespace shapes

__global__ void maths(const float* in, float* out) {
  float x = in[threadIdx.x], sine, cosine;
  sincosf(x, &sine, &cosine);
  float results[] = {rsqrtf(x),       __expf(x),    __logf(x),      sine,           cosine,           sinpif(x),
                     cospif(x),       exp10f(x),    normcdff(x),    __saturatef(x), min(x, 1.f),      max(x, 1.f),
                     __powf(x, 1.5f), abs(-x),      fminf(x, sqrtf(-x)), fmaxf(sqrtf(-x), x), __fdividef(1, x),
                     __fmul_rn(x, x), tanh(x)};
  for (int i = 0; i < sizeof results / sizeof x; ++i) out[i * blockDim.x + threadIdx.x] = results[i];
}

__global__ void integers(const unsigned* in, long long* out) {
  unsigned x = in[threadIdx.x];
  long long results[] = {__popc(x),
                         __clz(x),
                         __ffs(x),
                         __brev(x),
                         __umulhi(x, x),
                         __byte_perm(x, 0, 0x0123),
                         __funnelshift_l(x, x, 8),
                         __float_as_uint(__uint_as_float(x >> 2)),
                         __float2int_rn(x % 8 + 0.5f),
                         __double2int_rz(x),
                         min(x, -1)};
  memcpy(out + threadIdx.x * 11, results, sizeof results);
}

__global__ void greet(int n) {
  if (blockIdx.x == 1 && threadIdx.x == 2) printf("thread %d has %.1f\n", threadIdx.x, n / 2.0f);
}
