// Keeps daemon threads out of the binding while the interpreter shuts down.
//
// Python ends a thread that asks for the GIL during shutdown by unwinding its stack, which aborts the process if C++
// frames are on it. A kernel that is still running would also meet destroyed statics. So shutdown first waits for the
// calls in progress, and their threads then sleep until the process ends.
#pragma once

namespace tilewright::python {

/// Marks a call as in progress. It is made and destroyed with the GIL held.
class ActiveCall {
 public:
  ActiveCall();
  ~ActiveCall();
  ActiveCall(const ActiveCall&) = delete;
  ActiveCall& operator=(const ActiveCall&) = delete;
};

/// Makes the interpreter wait for active calls once all its exit handlers have run.
void wait_for_calls_at_exit();

}  // namespace tilewright::python
