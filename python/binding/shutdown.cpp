#include "shutdown.hpp"

#include <nanobind/nanobind.h>
#include <pthread.h>

#include <chrono>
#include <optional>
#include <thread>

namespace tilewright::python {
namespace {

namespace nb = nanobind;

// The GIL guards these. A thread's calls can nest, since the binding calls back into Python.
int active_calls = 0;
thread_local int own_calls = 0;
bool exit_has_begun = false;
std::optional<std::thread::id> exiting_thread;

void sleep_forever_if_exiting() {
  if (!exiting_thread || *exiting_thread == std::this_thread::get_id()) return;
  active_calls -= own_calls;
  PyEval_SaveThread();
  for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

void wait_for_calls(void* /*capsule_target*/) noexcept {
  if (!exit_has_begun) return;  // A child of multiprocessing drops its parent's handlers without running them.
  exiting_thread = std::this_thread::get_id();
  do {
    const nb::gil_scoped_release released;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  } while (active_calls > own_calls);
}

}  // namespace

ActiveCall::ActiveCall() {
  sleep_forever_if_exiting();
  ++active_calls;
  ++own_calls;
}

ActiveCall::~ActiveCall() {
  --active_calls;
  --own_calls;
  sleep_forever_if_exiting();
}

void wait_for_calls_at_exit() {
  // A later handler may still need other threads to make calls, so the wait cannot be a handler itself. It belongs to
  // this handler's argument, which atexit destroys after the last handler has run.
  const nb::object handler = nb::cpp_function([](nb::handle /*capsule*/) { exit_has_begun = true; });
  nb::module_::import_("atexit").attr("register")(handler, nb::capsule(&active_calls, wait_for_calls));
  pthread_atfork(nullptr, nullptr, [] { active_calls = own_calls; });  // The other threads do not exist in a child.
}

}  // namespace tilewright::python
