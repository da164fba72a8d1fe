// Programmatic dependent launch: a kernel starts before the one ahead of it in the stream has ended.

#pragma once

#include "include/ptx/base.cuh"

// Each kernel calls this before it writes global memory, or reads what the kernel ahead may write.
DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next kernel start. It comes after the wait, so that kernel can read at once what preceded this one.
DEVICE void pdl_trigger() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

DEVICE void pdl_wait_and_trigger() { pdl_wait(), pdl_trigger(); }
