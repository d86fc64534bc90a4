#include "runtime/threads.h"

#include <new>
#include <utility>

#include "runtime/platform.h"
#include "runtime/team.h"

namespace fulltilt {
namespace {

using namespace std::chrono_literals;

ThreadPool pool{};
std::atomic<bool> host_needs_team = false;
thread_local bool is_alone = false;
thread_local bool is_in_pool = false;
thread_local Index planned_threads = 0;  // within `with_team`
thread_local Team* own_team = nullptr;   // likewise, unless this thread works without it

// Whether borrowing the pool has paid lately. It does not while other programs keep its threads from their cores.
class Ledger {
 public:
  bool advises_team() const { return Clock::now() >= next_try_; }

  void enter(Clock::duration saved) {
    credit_ = std::min(credit_ + saved, kMostCredit);
    if (credit_ == kMostCredit) pause_ = kShortestPause;
    if (credit_ >= -kLeastLoss) return;
    next_try_ = Clock::now() + std::exchange(pause_, std::min(2 * pause_, kLongestPause));
    credit_ = {};
  }

 private:
  static constexpr Clock::duration kMostCredit = 25ms, kLeastLoss = 2ms, kShortestPause = 50ms, kLongestPause = 800ms;

  Clock::duration credit_ = kMostCredit, pause_ = kShortestPause;
  Clock::time_point next_try_;
};

thread_local Ledger ledger;

// Holds a value while it lasts.
template <class Value>
struct Setting {
  Value& place;
  const Value before;

  Setting(Value& place, Value value) : place(place), before(std::exchange(place, value)) {}
  ~Setting() { place = before; }
};

struct Gathering {
  Team team;
  Work lead;
  Clock::duration led{};
  std::exception_ptr failure{};  // the pool would turn it into a status
};

// The pool gives the first range to the thread that called it.
void take_part(Index begin, Index, void* context) {
  Gathering& gathering = *static_cast<Gathering*>(context);
  const FlushDenormals flush;
  const Setting in_pool(is_in_pool, true);
  if (begin > 0) return gathering.team.help(begin);
  const Setting leading(own_team, &gathering.team);
  const auto started = Clock::now();
  try {
    gathering.lead();
  } catch (...) {
    gathering.failure = std::current_exception();
  }
  gathering.led = Clock::now() - started;
  gathering.team.dismiss();
}

// Returns the time that the team saved.
Clock::duration gather(Index threads, Work lead) {
  Gathering gathering{Team(threads), lead};
  const auto started = Clock::now();
  if (pool.parallel_for(0, threads, 1, take_part, &gathering) != 0) throw std::bad_alloc();
  if (gathering.failure) std::rethrow_exception(gathering.failure);
  return gathering.team.time_saved() - (Clock::now() - started - gathering.led);
}

Index pool_size() {
  std::uint32_t threads = 1;
  if (pool.get_size) pool.get_size(&threads);
  return threads;
}

}  // namespace

void use_thread_pool(ThreadPool lent) { pool = lent; }

OnOneThread::OnOneThread(bool is_wanted) : before_(is_alone) { is_alone |= is_wanted; }
OnOneThread::~OnOneThread() { is_alone = before_; }

Index thread_count() { return is_alone ? 1 : planned_threads ? planned_threads : pool_size(); }

void with_team(Work lead) {
  const Index threads = thread_count();
  if (planned_threads || threads == 1) return lead();
  const Setting planning(planned_threads, threads);
  ledger.advises_team() || host_needs_team ? ledger.enter(gather(threads, lead)) : lead();
}

void confined_to_this_thread(Work call) {
  const Index threads = is_in_pool ? 1 : pool_size();
  if (threads == 1) return call();
  if (!pool.limit_openmp) {
    if (planned_threads) host_needs_team = true;
    return void(gather(threads, call));
  }
  struct Limit {
    const int threads, of_mkl = pool.limit_mkl ? pool.limit_mkl(1) : 0;
    ~Limit() {
      pool.limit_openmp(threads);
      if (pool.limit_mkl) pool.limit_mkl(of_mkl);
    }
  } const limit{static_cast<int>(threads)};
  pool.limit_openmp(1);
  call();
}

void run_tasks(Index count, void (*run)(Index, const void*), const void* context) {
  const auto alone = [=] {
    const FlushDenormals flush;
    for (Index task = 0; task < count; ++task) run(task, context);
  };
  if (count <= 1 || is_alone) return alone();
  with_team([&] { own_team ? own_team->share(count, run, context) : alone(); });
}

}  // namespace fulltilt
