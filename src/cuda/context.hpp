// The calling thread's CUDA context, for which the runtime has no functions.
#pragma once

#include <cstdint>

namespace tilewright::cuda {

/// Returns the context's handle, or 0 if the thread has none.
intptr_t current_context();

void set_current_context(intptr_t handle);

/// The thread must have a context. Unlike a handle, its number is never used again for another.
uint64_t current_context_id();

}  // namespace tilewright::cuda
