#include "runtime/team.h"

#include <thread>

#include "check.h"

namespace fulltilt {
namespace {

template <class Task>
void share(Team& team, Index count, const Task& task) {
  team.share(count, [](Index index, const void* context) { (*static_cast<const Task*>(context))(index); }, &task);
}

void require_each_once(Team& team, Index count) {
  std::vector<int> runs(count);
  share(team, count, [&](Index task) { ++runs[task]; });
  require(std::ranges::count(runs, 1) == count, "each task runs once");
}

}  // namespace

// Of its five members, one comes only once all is over. A leader that waited for it would never return.
void test_team() {
  Team team(5);
  require_each_once(team, 23);
  std::vector<std::thread> helpers;
  for (const Index member : {1, 2, 4}) helpers.emplace_back([&, member] { team.help(member); });
  for (int round = 0; round < 3000; ++round) require_each_once(team, between(2, 40));

  // These tasks end only if another member takes one, also after so long that all have gone to sleep.
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  std::atomic<int> started = 0;
  share(team, 2, [&](Index) {
    for (++started; started < 2;) std::this_thread::yield();
  });

  std::atomic<int> ended = 0;
  try {
    share(team, 30, [&](Index task) { task % 7 == 3 ? throw std::bad_alloc() : void(++ended); });
    require(false, "a task's exception reaches the leader");
  } catch (const std::bad_alloc&) {
    require(ended == 26, "all tasks have ended before it is rethrown");
  }
  require_each_once(team, 9);
  team.dismiss();
  team.help(3);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace fulltilt
