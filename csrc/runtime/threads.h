// Runs tasks on a thread pool that the host lends us, so that no second pool competes with PyTorch's.
#pragma once

#include "runtime/range.h"

namespace fulltilt {

// The signatures of torch_parallel_for and torch_get_num_threads in PyTorch's stable C interface.
struct ThreadPool {
  using Body = void (*)(Index begin, Index end, void* context);
  std::int32_t (*parallel_for)(Index begin, Index end, Index grain, Body body, void* context);
  std::int32_t (*get_size)(std::uint32_t* threads);
};

// Until this is called, tasks run on the calling thread.
void use_thread_pool(ThreadPool pool);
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

// Which thread runs a task varies, so a task that sums must write a result of its own. Denormals count as zero.
void run_tasks(Index count, void (*run)(Index task, const void* context), const void* context);

template <class Task>
void run_tasks(Index count, const Task& task) {
  run_tasks(count, [](Index index, const void* context) { (*static_cast<const Task*>(context))(index); }, &task);
}

// How many tasks are worth starting for one pass over this many floats.
inline Index tasks_for_pass(Index floats) {
  constexpr Index kSmallestShare = 8192;  // below this, waking a thread costs more than it saves
  return floats < 2 * kSmallestShare ? 1 : std::min(floats / kSmallestShare, thread_count());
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
