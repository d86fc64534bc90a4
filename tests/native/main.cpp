// kernel_tests ROUNDS [large]: tests every build of the kernels that this processor can run, and prints their names.
#include <thread>

#include "check.h"
#include "runtime/host_product.h"
#include "runtime/instruction_sets.h"
#include "runtime/threads.h"

using namespace fulltilt;

namespace {

// Three real threads stand in for any number.
std::int32_t parallel_for(Index begin, Index end, Index, ThreadPool::Body body, void* context) {
  const auto run = [=](Index part) {
    const Index length = ceil_div(end - begin, 3);
    const Range share = Range{begin, end}.block(begin + part * length, length);
    if (share.size() > 0) body(share.begin, share.end, context);
  };
  std::thread second(run, 1), third(run, 2);
  run(0);
  second.join();
  third.join();
  return 0;
}

std::int32_t get_size(std::uint32_t* threads) {
  *threads = pool_size;
  return 0;
}

void multiply_plainly(Element, const HostMatrix& left, const HostMatrix& right, const HostMatrix& out,
                      bool accumulate) {
  const auto at = [](const HostMatrix& m, Index row, Index column) -> float& {
    return static_cast<float*>(const_cast<void*>(m.data))[row * m.strides[0] + column * m.strides[1]];
  };
  ++host_products;
  for (Index row = 0; row < out.shape[0]; ++row) {
    for (Index column = 0; column < out.shape[1]; ++column) {
      double sum = accumulate ? at(out, row, column) : 0;
      for (Index k = 0; k < left.shape[1]; ++k) sum += double{at(left, row, k)} * at(right, k, column);
      at(out, row, column) = static_cast<float>(sum);
    }
  }
}

}  // namespace

int main(int count, char** arguments) {
  require(count > 1, "usage: kernel_tests ROUNDS [large]");
  use_thread_pool({parallel_for, get_size});
  host_product = multiply_plainly;
  test_team();
  for (const Kernels* kernels : usable_kernels()) {
    for (int round = 0; round < std::atoi(arguments[1]); ++round) {
      generator.seed(round);
      pool_size = one_of({1, 2, 7, 64});
      test_convolution(*kernels);
      test_epilogue(*kernels);
      test_elementwise(*kernels);
      test_pointwise(*kernels);
      test_primitives(*kernels);
      if (round % 4 == 0) test_sequences(*kernels);
    }
    if (count > 2) {
      test_large_convolutions(*kernels);
      test_long_sums(*kernels);
    }
    require(host_products.exchange(0) > 0, "the host's product was never called");
    std::printf("%s\n", kernels->name);
  }
}
