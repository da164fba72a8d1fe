// Programmatic dependent launch: a kernel starts before the one ahead of it in the stream has ended.

#pragma once

#include "include/ptx/base.cuh"

// Each kernel calls this before it touches global memory. The next kernel may start only after this, so it can read
// at once what was written before this one began.
DEVICE void pdl_wait_and_trigger() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}
