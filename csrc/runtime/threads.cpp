#include "runtime/threads.h"

#include <atomic>
#include <new>
#include <utility>

#include "runtime/platform.h"

namespace fulltilt {
namespace {

ThreadPool pool{};
thread_local bool is_alone = false;

struct Job {
  Index count;
  void (*run)(Index, const void*);
  const void* context;
  std::atomic<Index> next;
};

// A thread starts with the task of its own number, whose data the previous kernel likely left in its cache.
void work(Index begin, Index end, void* context) {
  Job& job = *static_cast<Job*>(context);
  const FlushDenormals flush;
  for (Index task = begin; task < end; ++task) job.run(task, job.context);
  for (Index task; (task = job.next.fetch_add(1, std::memory_order_relaxed)) < job.count;) job.run(task, job.context);
}

}  // namespace

void use_thread_pool(ThreadPool lent) { pool = lent; }

OnOneThread::OnOneThread(bool is_wanted) : before_(std::exchange(is_alone, is_wanted)) {}
OnOneThread::~OnOneThread() { is_alone = before_; }

Index thread_count() {
  std::uint32_t threads = 1;
  if (pool.get_size && !is_alone) pool.get_size(&threads);
  return threads;
}

void run_tasks(Index count, void (*run)(Index, const void*), const void* context) {
  const Index threads = count <= 1 ? count : std::min(count, thread_count());
  if (threads <= 1) {
    const FlushDenormals flush;
    for (Index task = 0; task < count; ++task) run(task, context);
    return;
  }
  Job job{count, run, context, threads};
  // The pool turns an exception into a status, and running out of memory is the only one a task raises.
  if (pool.parallel_for(0, threads, 1, work, &job) != 0) throw std::bad_alloc();
}

}  // namespace fulltilt
