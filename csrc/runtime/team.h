// Threads that share tasks without ever meeting. The leader waits only for tasks that have been taken, so a thread that
// the system has set aside for another program holds nobody up.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <vector>

#include "runtime/range.h"

namespace fulltilt {

using Clock = std::chrono::steady_clock;

class Team {
 public:
  explicit Team(Index size) : queues_(size) {}
  Index size() const { return std::ssize(queues_); }

  // For member 0, the leader. `share` rethrows the first exception of any task, once all have ended.
  void share(Index count, void (*run)(Index task, const void* context), const void* context);
  void dismiss();
  // So far: how much sooner the tasks ended than if the leader had run them all. It may be negative.
  Clock::duration time_saved() const { return saved_; }

  // For the other members, at any time. It returns once the team is dismissed.
  void help(Index member);

 private:
  // A member starts with neighbouring tasks, whose data the previous kernel likely left in its cache.
  struct alignas(64) Queue {
    std::atomic<std::uint64_t> bounds;  // the first task that nobody has taken, and the end, in 32 bits each

    void fill(Range tasks);
    Index take(bool from_the_end);  // -1 if it is empty
  };

  // A value that threads wait on: at first awake, since it mostly changes within microseconds.
  struct alignas(64) Signal {
    std::atomic<Index> value;
    std::atomic<int> sleepers;
    std::mutex lock;
    std::condition_variable bell;

    template <class Condition>
    Index wait_until(Condition holds);
    void wake();
  };

  Clock::duration time_away();  // from its core, of the leader, since it last asked
  Index work(Index member);     // returns how many tasks it ran

  std::vector<Queue> queues_;
  Signal round_{}, unfinished_{};
  void (*run_)(Index, const void*) = nullptr;
  const void* context_ = nullptr;
  std::atomic_flag has_failed_;
  std::exception_ptr failure_;
  Clock::duration saved_{}, on_core_{};
  Clock::time_point asked_;
};

}  // namespace fulltilt
