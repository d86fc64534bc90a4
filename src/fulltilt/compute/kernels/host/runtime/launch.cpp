// Spreads a launch's blocks over the cores.
#include <stdio.h>
#include <time.h>

#include <atomic>

#include "../abi.h"
#include "checker.h"
#include "core.h"
#include "pool.h"

namespace fulltilt {
namespace {

constexpr double kWorthHelp = 100e3;  // nanoseconds of work, a few times what it takes to wake a thread
constexpr unsigned kChunksPerCore = 32;

enum Status { kDone, kFault, kNoMemory };
thread_local Fault last_fault;

double nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

class Job {
 public:
  Job(Kernel& kernel, const Launch& launch, Checker* checker)
      : kernel_(kernel),
        launch_(launch),
        checker_(checker),
        blocks_(uint64_t(launch.grid.x) * launch.grid.y * launch.grid.z),
        cores_(checker ? 1 : (blocks_ < launch.cores ? blocks_ : launch.cores)),
        chunk_(blocks_ / (launch.cores * kChunksPerCore) + 1) {}

  Status run() {
    Core& core = Core::own();
    if (!core.prepare(kernel_, launch_, checker_, false)) return kNoMemory;
    const double start = nanoseconds(), threads = launch_.block.x * launch_.block.y * launch_.block.z;
    float pace;
    __atomic_load(&kernel_.nanoseconds_per_thread, &pace, __ATOMIC_RELAXED);
    // The last launch predicts this one, which may yet turn out longer.
    bool is_long = pace * threads * blocks_ > kWorthHelp, is_helped = false;
    uint64_t done = 0;
    for (uint64_t count = 1; count > 0; done += count) {
      if (cores_ > 1 && !is_helped) {
        is_long = is_long || (done > 0 && nanoseconds() - start > kWorthHelp);
        is_helped = is_long && next_ < blocks_ && Pool::instance().start(cores_ - 1, help, this);
      }
      count = run_chunk(core);
    }
    if (done > 0) pace = (nanoseconds() - start) / (threads * done);
    __atomic_store(&kernel_.nanoseconds_per_thread, &pace, __ATOMIC_RELAXED);
    if (is_helped) Pool::instance().finish();
    if (kernel_.prints) fflush(stdout);
    if (!failed_) return kDone;
    last_fault = fault_;
    return kFault;
  }

 private:
  static void help(void* self) {
    Job& job = *static_cast<Job*>(self);
    Core& core = Core::own();
    if (!core.prepare(job.kernel_, job.launch_, nullptr, true)) return;
    while (job.run_chunk(core) > 0) continue;
  }

  // Blocks start in order, so one may wait for the result of an earlier one. Returns how many it ran.
  uint64_t run_chunk(Core& core) {
    const uint64_t first = next_.fetch_add(chunk_, std::memory_order_relaxed);
    if (first >= blocks_ || failed_) return 0;
    const uint64_t count = blocks_ - first < chunk_ ? blocks_ - first : chunk_;
    if (core.run(first, count)) return count;
    if (!failed_.exchange(true)) fault_ = core.fault;
    return 0;
  }

  Kernel& kernel_;
  const Launch& launch_;
  Checker* const checker_;
  const uint64_t blocks_, cores_, chunk_;
  std::atomic<uint64_t> next_{0};
  std::atomic<bool> failed_{false};
  Fault fault_;
};

}  // namespace

#pragma GCC visibility push(default)

extern "C" int fulltilt_launch(Kernel* kernel, const Launch* launch) {
  if (kernel->checked_shared == nullptr) return Job(*kernel, *launch, nullptr).run();
  Checker checker(*kernel, *launch);
  if (!checker.copy_in()) return kNoMemory;
  const Status status = Job(*kernel, *launch, &checker).run();
  if (status == kDone) checker.copy_out();
  return status;
}

extern "C" const Fault* fulltilt_last_fault() { return &last_fault; }

#pragma GCC visibility pop

}  // namespace fulltilt
