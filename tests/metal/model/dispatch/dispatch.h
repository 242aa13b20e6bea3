// Stands in for libdispatch's serial queues.
#pragma once

struct dispatch_queue_s {
  bool is_current = false;
};
using dispatch_queue_t = dispatch_queue_s*;

/// As with the real one, an exception that leaves `work` ends the process.
inline void dispatch_sync_f(dispatch_queue_t queue, void* context, void (*work)(void*)) noexcept {
  queue->is_current = true;
  work(context);
  queue->is_current = false;
}
