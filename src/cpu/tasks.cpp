#include "cpu/tasks.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>
#include <vector>

#include "kernels/common/portable.hpp"

namespace tilewright::cpu {
namespace {

constexpr int kMaxThreads = 1024;

/// The processors on which the constructing thread may run.
class Affinity {
 public:
#ifdef __linux__
  Affinity() { sched_getaffinity(0, sizeof(mask_), &mask_); }
  [[nodiscard]] int count() const { return CPU_COUNT(&mask_) > 0 ? CPU_COUNT(&mask_) : all(); }
  void follow(const Affinity& other) {
    if (CPU_EQUAL(&mask_, &other.mask_)) return;
    mask_ = other.mask_;
    sched_setaffinity(0, sizeof(mask_), &mask_);
  }

 private:
  cpu_set_t mask_{};
#else
  [[nodiscard]] int count() const { return all(); }
  void follow(const Affinity& /*other*/) {}

 private:
#endif
  static int all() { return std::max(1, static_cast<int>(std::thread::hardware_concurrency())); }
};

/// One call's tasks.
struct Batch {
  const std::function<void(int64_t)>& task;
  int64_t count;
  std::atomic<int> seats;  ///< This many more threads may join.
  std::atomic<int64_t> next = 0;
  std::atomic<int> helpers = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  Affinity affinity;

  void drain() noexcept {
    try {
      for (int64_t index = next++; index < count; index = next++) task(index);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }
};

/// Waking a thread takes as long as a small call, so a waiter first polls for a moment.
template <class Condition>
void poll_briefly(const Condition& met) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!met() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

/// Callers work on their own batches and never wait for a worker to start, so any number of them can share the pool.
class Pool {
 public:
  void run(Batch& batch) {
    const int wanted = batch.seats;
    {
      const std::scoped_lock lock(mutex_);
      grow_to(wanted);
      open_.push_back(&batch);
      ++posted_;
    }
    for (int i = 0; i < wanted; ++i) work_.notify_one();
    batch.drain();
    std::unique_lock lock(mutex_);
    std::erase(open_, &batch);
    lock.unlock();
    const auto alone = [&] { return batch.helpers == 0; };
    poll_briefly(alone);
    lock.lock();
    done_.wait(lock, alone);
  }

 private:
  void grow_to(int workers) {
    try {
      for (; workers_ < workers; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      return;  // The threads that exist do the work.
    }
  }

  [[noreturn]] void serve() {
    Affinity affinity;
    std::unique_lock lock(mutex_);
    for (;;) {
      work_.wait(lock, [&] { return !open_.empty(); });
      Batch& batch = *open_.front();
      if (--batch.seats == 0) open_.erase(open_.begin());
      ++batch.helpers;
      const uint64_t seen = posted_;
      lock.unlock();
      affinity.follow(batch.affinity);
      batch.drain();
      lock.lock();
      if (--batch.helpers == 0) done_.notify_all();
      lock.unlock();
      poll_briefly([&] { return posted_ != seen; });
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable work_, done_;
  std::vector<Batch*> open_;
  std::atomic<uint64_t> posted_ = 0;
  int workers_ = 0;
};

/// Never destroyed, because its workers outlive main. A forked child has none of them, and starts another.
std::atomic<Pool*> current_pool = nullptr;
std::atomic<bool> forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  current_pool = nullptr;
  forked = true;
});

Pool& pool() {
  Pool* existing = current_pool;
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

/// An OpenMP runtime that the process has loaded, as PyTorch does. Its idle threads spin for milliseconds and would
/// take the cores from ours, so tasks run on them instead. Its teams do not survive a fork.
struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
  int (*team_size)();

  static std::optional<OpenMp> find() {
    static std::atomic<void*> parallel = nullptr;
    static std::atomic<void*> team_size = nullptr;
    if (parallel == nullptr) parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    if (parallel == nullptr) return std::nullopt;
    if (team_size == nullptr) team_size = dlsym(RTLD_DEFAULT, "omp_get_max_threads");
    if (team_size == nullptr) return std::nullopt;
    return OpenMp{reinterpret_cast<decltype(OpenMp::parallel)>(parallel.load()),
                  reinterpret_cast<decltype(OpenMp::team_size)>(team_size.load())};
  }
};

/// 0 unless the variable holds a positive whole number.
int requested_threads() {
  const char* text = std::getenv("TILEWRIGHT_NUM_THREADS");  // NOLINT(concurrency-mt-unsafe): read once
  if (text == nullptr) return 0;
  char* end = nullptr;
  const long count = std::strtol(text, &end, 10);
  return *end == '\0' ? static_cast<int>(std::clamp<long>(count, 0, kMaxThreads)) : 0;
}

}  // namespace

int thread_limit() {
  static const int requested = requested_threads();
  if (requested > 0) return requested;
  const std::optional<OpenMp> openmp = OpenMp::find();
  return openmp ? openmp->team_size() : Affinity().count();
}

int threads_for(double cycles) {
  constexpr double kCyclesPerThread = 30e3;
  if (cycles < 2 * kCyclesPerThread) return 1;
  return static_cast<int>(std::min<double>(cycles / kCyclesPerThread, thread_limit()));
}

void run_tasks(int64_t count, int threads, const std::function<void(int64_t)>& task) {
  threads = static_cast<int>(std::min<int64_t>(threads, count));
  if (threads <= 1) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  Batch batch{.task = task, .count = count, .seats = threads};
  if (const std::optional<OpenMp> openmp = OpenMp::find(); openmp && !forked && threads <= openmp->team_size()) {
    // The whole team is called, because a runtime ends the threads that a smaller team leaves out.
    const auto member = [](void* shared) {
      if (auto* work = static_cast<Batch*>(shared); work->seats-- > 0) work->drain();
    };
    openmp->parallel(member, &batch, 0, 0);
  } else {
    --batch.seats;
    pool().run(batch);
  }
  if (batch.failed) std::rethrow_exception(batch.failure);
}

void run_ranges(int64_t count, double cycles, const std::function<void(int64_t, int64_t)>& task) {
  // Several ranges for each thread, so that a late thread's share goes to the others.
  constexpr double kFewest = 4;
  constexpr double kMost = 16;
  constexpr double kCyclesPerRange = 500e3;
  if (count == 0) return;
  const double total = static_cast<double>(count) * cycles;
  const auto threads = static_cast<int>(std::min<int64_t>(threads_for(total), count));
  if (threads == 1) return task(0, count);
  const auto each = static_cast<int64_t>(std::clamp(total / threads / kCyclesPerRange, kFewest, kMost));
  // Each thread goes through a share of its own, and then helps the others from the far ends of theirs. Threads that
  // fault on one huge page would each clear a copy of it, and a share that stays on one core stays in its cache.
  struct alignas(64) Share {
    std::atomic<int64_t> claimed = 0, stolen = 0;
  };
  std::vector<Share> shares(threads);
  const auto run = [&](int64_t range) {
    const auto start_of = [&, ranges = threads * each](int64_t index) {
      return (count / ranges * index) + (count % ranges * index / ranges);
    };
    if (start_of(range) < start_of(range + 1)) task(start_of(range), start_of(range + 1));
  };
  run_tasks(threads, threads, [&](int64_t own) {
    for (int64_t next = 0; shares[own].claimed++ < each; ++next) run((own * each) + next);
    for (int64_t step = 1; step < threads; ++step) {
      const int64_t other = (own + step) % threads;
      Share& share = shares[other];
      if (share.claimed >= each) continue;  // Reading leaves the cache line shared.
      while (share.claimed++ < each) run(((other + 1) * each) - 1 - share.stolen++);
    }
  });
}

}  // namespace tilewright::cpu
