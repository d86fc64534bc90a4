// kernel_tests ROUNDS [large]: tests every build of the kernels that this processor can run, and prints their names.
#include <thread>

#include "check.h"
#include "runtime/instruction_sets.h"
#include "runtime/threads.h"

using namespace fulltilt;

namespace {

// Three real threads stand in for any number.
std::int32_t parallel_for(Index begin, Index end, Index, ThreadPool::Body body, void* context) {
  threads_used = std::max(threads_used, end - begin);
  const auto run = [=](Index part) {
    const Range share = Range{begin, end}.part(part, 3);
    body(share.begin, share.end, context);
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

}  // namespace

int main(int count, char** arguments) {
  require(count > 1, "usage: kernel_tests ROUNDS [large]");
  use_thread_pool({parallel_for, get_size});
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
      test_work_fills_many_cores(*kernels);
    }
    std::printf("%s\n", kernels->name);
  }
}
