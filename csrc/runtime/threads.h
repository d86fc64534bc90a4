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

// Which thread runs a task varies, so a task that sums must write a result of its own. Denormals count as zero.
void run_tasks(Index count, void (*run)(Index task, const void* context), const void* context);

template <class Task>
void run_tasks(Index count, const Task& task) {
  run_tasks(count, [](Index index, const void* context) { (*static_cast<const Task*>(context))(index); }, &task);
}

// How many tasks are worth starting for one pass over this many floats.
Index tasks_for_pass(Index floats);

// One pass over `rows` rows of `row_floats` each: calls visit(Range of rows) in parallel.
template <class Visit>
void parallel_rows(Index rows, Index row_floats, const Visit& visit) {
  const Index parts = std::min(rows, tasks_for_pass(rows * row_floats));
  run_tasks(parts, [&](Index part) { visit(Range{0, rows}.part(part, parts)); });
}

}  // namespace fulltilt
