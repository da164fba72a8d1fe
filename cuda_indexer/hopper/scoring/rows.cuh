// What both scorers read of a launch's rows.

#pragma once

#include "include/ptx/thread.cuh"
#include "scoring/launch.cuh"  // generated from launch.py

namespace scoring {

DEVICE int scored_of(const Arguments& args, int seen) {
  return seen > args.unscored ? max(min(seen, args.stop_key) - args.first_key, 0) : 0;
}

DEVICE int scored_keys(const Arguments& args, int row) {
  return scored_of(args, row < args.rows ? args.visible[row] : 0);
}

// From a key's score to its place in the row's sample, or 0 if it has none.
DEVICE int distance_to_sample(const Arguments& args, uint32_t key) {
  return args.sample_start && key % SAMPLE_STRIDE == 0 ? args.sample_start + key / SAMPLE_STRIDE - key : 0;
}

// Between them, the blocks start to fetch the block table, or its first part, while they still read the rows' lengths.
DEVICE void prefetch_table(const Arguments& args) {
  const int entry = 16 * (threadIdx.x * gridDim.x + blockIdx.x);
  if (threadIdx.x < 32 && entry < args.table_size) prefetch_l2(args.block_table + entry);
}

}  // namespace scoring
