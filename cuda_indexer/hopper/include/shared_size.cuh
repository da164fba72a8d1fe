// Tells the launcher how much shared memory a kernel's layout takes.

#pragma once

#include "include/ptx/base.cuh"

// runtime/build.py finds the label in the binary, and reads the size before it. So no GPU is needed to learn it.
struct SharedSize {
  uint32_t bytes;
  char label[60];
};

#define EXPORT_SHARED_SIZE(kernel, Layout) \
  DEVICE_DATA SharedSize kernel##_shared_size = {sizeof(Layout), "shared bytes of " #kernel}
