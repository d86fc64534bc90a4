#include "runtime/team.h"

#include <thread>
#include <utility>

#include "runtime/platform.h"

namespace fulltilt {
namespace {

constexpr Index kDismissed = -1;
constexpr std::chrono::microseconds kSpinning{20}, kAwake{1000};
constexpr std::chrono::microseconds kShortestAbsence{300};  // worth a call to the system

}  // namespace

void Team::Queue::fill(Range tasks) { bounds.store(tasks.begin << 32 | tasks.end, std::memory_order_release); }

Index Team::Queue::take(bool from_the_end) {
  for (std::uint64_t seen = bounds.load(std::memory_order_relaxed);;) {
    const Index first = seen >> 32, end = seen & 0xffffffff;
    if (first == end) return -1;
    const std::uint64_t rest = from_the_end ? seen - 1 : seen + (std::uint64_t{1} << 32);
    if (bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire)) return from_the_end ? end - 1 : first;
  }
}

// A thread that waits offers its core, which the thread that it waits for may need.
template <class Condition>
Index Team::Signal::wait_until(Condition holds) {
  Index seen = value;
  if (holds(seen)) return seen;
  for (const auto start = Clock::now(); !holds(seen = value);) {
    const auto waited = Clock::now() - start;
    if (waited < kAwake) {
      waited < kSpinning ? relax() : std::this_thread::yield();
      continue;
    }
    std::unique_lock guard(lock);
    ++sleepers;
    bell.wait(guard, [&] { return holds(value); });
    --sleepers;
  }
  return seen;
}

void Team::Signal::wake() {
  if (sleepers == 0) return;
  const std::lock_guard guard(lock);
  bell.notify_all();
}

void Team::share(Index count, void (*run)(Index, const void*), const void* context) {
  if (Clock::now() - asked_ > kShortestAbsence) time_away();
  run_ = run, context_ = context;
  unfinished_.value = count;
  const Index members = std::min(count, size());
  for (Index member = 0; member < members; ++member) queues_[member].fill(Range{0, count}.part(member, members));
  ++round_.value;
  round_.wake();
  const auto started = Clock::now();
  const Index own = work(0);
  auto worked = Clock::now() - started;
  if (worked > kShortestAbsence) worked -= std::min(worked, time_away());
  unfinished_.wait_until([](Index left) { return left == 0; });
  saved_ += (own ? worked * count / own : worked) - (Clock::now() - started);
  if (!failure_) return;
  has_failed_.clear();
  std::rethrow_exception(std::exchange(failure_, nullptr));
}

Clock::duration Team::time_away() {
  const auto asked = std::exchange(asked_, Clock::now());
  const auto on_core = std::exchange(on_core_, time_on_core());
  return (asked_ - asked) - (on_core_ - on_core);
}

void Team::dismiss() {
  round_.value = kDismissed;
  round_.wake();
}

void Team::help(Index member) {
  for (Index last = 0; (last = round_.wait_until([=](Index round) { return round != last; })) != kDismissed;) {
    work(member);
  }
}

// A member that is late may take a task of a later round. So it reads what to run only once it has taken one.
Index Team::work(Index member) {
  Index done = 0;
  for (Index other = 0; other < size(); ++other) {
    Queue& queue = queues_[member + other - (member + other < size() ? 0 : size())];
    for (Index task; (task = queue.take(other > 0)) >= 0;) {
      try {
        run_(task, context_);
      } catch (...) {
        if (!has_failed_.test_and_set()) failure_ = std::current_exception();
      }
      ++done;
      if (--unfinished_.value == 0) return unfinished_.wake(), done;
    }
  }
  return done;
}

}  // namespace fulltilt
