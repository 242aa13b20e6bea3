#include <gtest/gtest.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <latch>

#include "cpu/tasks.hpp"

namespace tilewright::cpu {
namespace {

constexpr int kThreads = 3;

/// Returns only if each task gets a thread of its own.
void on_each_thread(const std::function<void()>& action) {
  std::latch together(kThreads);
  run_tasks(kThreads, kThreads, [&](int64_t /*index*/) {
    together.arrive_and_wait();
    action();
  });
}

bool runs_each_task_once(int64_t count) {
  std::vector<int> runs(count);
  run_tasks(count, kThreads, [&](int64_t index) { ++runs[index]; });
  return std::ranges::count(runs, 1) == count;
}

TEST(Threads, ServeConcurrentCallers) {
  const auto caller = [] {
    int right = 0;
    for (int count = 0; count < 200; ++count) right += runs_each_task_once(count) ? 1 : 0;
    return right;
  };
  std::array<std::future<int>, 4> callers;
  for (auto& result : callers) result = std::async(std::launch::async, caller);
  for (auto& result : callers) EXPECT_EQ(result.get(), 200);
}

TEST(Threads, CoverEachItemOfTheRangesOnce) {
  for (const double cycles : {1e4, 1e7}) {
    for (int64_t count = 0; count < 120; ++count) {
      std::vector<int> runs(count);
      run_ranges(count, cycles, [&](int64_t first, int64_t last) {
        EXPECT_LT(first, last);
        for (int64_t item = first; item < last; ++item) ++runs[item];
      });
      EXPECT_EQ(std::ranges::count(runs, 1), count);
    }
  }
}

TEST(Threads, HandAnExceptionToTheCaller) {
  EXPECT_THROW(on_each_thread([] { throw std::bad_alloc(); }), std::bad_alloc);
  EXPECT_TRUE(runs_each_task_once(100));
}

TEST(Threads, FollowTheCallersAffinity) {
  cpu_set_t all;
  cpu_set_t one;
  ASSERT_EQ(sched_getaffinity(0, sizeof(all), &all), 0);
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  for (const cpu_set_t* wanted : {&all, &one, &all}) {
    ASSERT_EQ(sched_setaffinity(0, sizeof(cpu_set_t), wanted), 0);
    std::atomic<int> matching = 0;
    on_each_thread([&] {
      cpu_set_t mine;
      if (sched_getaffinity(0, sizeof(mine), &mine) == 0 && CPU_EQUAL(&mine, wanted)) ++matching;
    });
    EXPECT_EQ(matching, kThreads);
  }
}

TEST(Threads, StartAgainInAForkedChild) {
#ifdef TILEWRIGHT_EMULATED
  GTEST_SKIP() << "qemu cannot start threads in the child of a process that has some";
#endif
  on_each_thread([] {});
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    on_each_thread([] {});
    _exit(runs_each_task_once(100) ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace tilewright::cpu
