// Runs tasks on a thread pool that the host lends us, so that no second pool competes with PyTorch's.
#pragma once

#include "runtime/range.h"

namespace fulltilt {

// The signatures of torch_parallel_for and torch_get_num_threads in PyTorch's stable C interface.
struct ThreadPool {
  using Body = void (*)(Index begin, Index end, void* context);
  std::int32_t (*parallel_for)(Index begin, Index end, Index grain, Body body, void* context);
  std::int32_t (*get_size)(std::uint32_t* threads);
  // These limit the threads of the host's libraries, for the calling thread. Without the first, nothing can.
  void (*limit_openmp)(int threads) = nullptr;
  int (*limit_mkl)(int threads) = nullptr;  // it returns the limit from before
};

// Until this is called, tasks run on the calling thread.
void use_thread_pool(ThreadPool pool);
// How many threads the work is divided for. It alone decides the bits, and not how many of them turn up.
Index thread_count();

// While one lasts, this thread's work stays with it. Work that fits its cache is done before others could fetch it.
class OnOneThread {
 public:
  explicit OnOneThread(bool is_wanted);
  ~OnOneThread();
  OnOneThread(const OnOneThread&) = delete;

 private:
  bool before_;
};

// A function without arguments, which must outlast its use.
class Work {
 public:
  template <class Function>
  Work(const Function& function)
      : context_(&function), run_([](const void* context) { (*static_cast<const Function*>(context))(); }) {}
  void operator()() const { run_(context_); }

 private:
  const void* context_;
  void (*run_)(const void*);
};

// Runs `lead` on this thread, while the pool's others stand by for the tasks that it starts. The pool waits for all its
// threads whenever it is borrowed. So it is borrowed for many kernels at once, and not at all while that loses time.
void with_team(Work lead);

// For a call to the host's libraries, which would otherwise start threads of their own, and round differently.
void confined_to_this_thread(Work call);

// Which thread runs a task varies, so a task that sums must write a result of its own. Denormals count as zero.
void run_tasks(Index count, void (*run)(Index task, const void* context), const void* context);

template <class Task>
void run_tasks(Index count, const Task& task) {
  run_tasks(count, [](Index index, const void* context) { (*static_cast<const Task*>(context))(index); }, &task);
}

// Enough for the fast cores to take work over from the slow ones.
inline Index tasks_for_balance() {
  const Index threads = thread_count();
  return threads == 1 ? 1 : threads * (threads == 2 ? 4 : 8);
}

// Cores differ in speed, or share theirs with another thread, so the others wait for about this much of a last task.
// The more there are, the surer it is that a slow one has it.
inline double expected_lag() { return std::min((thread_count() - 1) / 8.0, 1.5); }

// How many tasks are worth starting for one pass over this many floats.
inline Index tasks_for_pass(Index floats) {
  constexpr Index kSmallestShare = 8192;  // below this, handing a task over costs more than it saves
  if (floats < 2 * kSmallestShare) return 1;
  const Index shares = floats / kSmallestShare, threads = thread_count();
  return shares <= threads ? shares : std::min(shares / threads * threads, tasks_for_balance());
}

// One task's part of `count` things. A task that is alone does not wait for a division.
inline Range share_of(Index count, Index part, Index parts) {
  return parts == 1 ? Range{0, count} : Range{0, count}.part(part, parts);
}

// One pass over `rows` rows of `row_floats` each: calls visit(Range of rows) in parallel.
template <class Visit>
void parallel_rows(Index rows, Index row_floats, const Visit& visit) {
  const Index parts = std::min(rows, tasks_for_pass(rows * row_floats));
  run_tasks(parts, [&](Index part) { visit(share_of(rows, part, parts)); });
}

}  // namespace fulltilt
