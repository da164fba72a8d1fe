// The general scorer's sizes, and the ring of shared memory between its loader and its scorers.

#pragma once

#include "include/ptx/async_copy.cuh"
#include "include/ptx/thread.cuh"
#include "scoring/launch.cuh"  // generated from launch.py
#include "scoring/shares.cuh"

namespace scoring::general {

constexpr int STAGES = 12;
constexpr int STAGE_VECTORS = 128;                        // keys, or a slice of the heads of a tile's tokens
constexpr int TILE_TOKENS = STAGE_VECTORS / SLICE_HEADS;  // one for each lane of four
constexpr int KEY_STAGES = 4, BLOCK_KEYS = KEY_STAGES * STAGE_VECTORS;
constexpr int SCORER_WARPS = 8, LOADER_WARPS = 4;
constexpr int GROUP_ROWS = 128;
// The blocks share out 8 MiB of queries at a time, which stay in the L2 cache while every key goes by.
constexpr int ROUND_GROUPS = (8 << 20) / (GROUP_ROWS * HEADS * DIM);
static_assert(sizeof(Factors) % 128 == 16, "it staggers the lanes' weights across the banks");
static_assert(GENERAL_THREADS == 32 * (SCORER_WARPS + LOADER_WARPS) && DIM == 128);
static_assert(SLICES <= 2 && LOADER_WARPS == TILE_TOKENS);

// Sent with a block's first keys. Keys count from `first_key`.
struct alignas(16) Job {
  int first_row, stop_row, key, end;
  int stop_quick;  // the tiles that start before this row go to scratch, and with shares, all their tokens have terms
};

union Numbers {
  float scales[STAGE_VECTORS];
  Factors factors[TILE_TOKENS];
};

struct Shared {
  uint8_t vectors[STAGES][(STAGE_VECTORS + 2 * TILE_TOKENS) * DIM];  // the terms follow a tile's last slice
  Numbers numbers[STAGES];
  Job jobs[STAGES];
  Mbarrier filled[STAGES], emptied[STAGES];
  int group_costs[MOST_ROWS / GROUP_ROWS];
  bool one_band[MOST_ROWS / GROUP_ROWS];
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

struct Ring {
  int stage = 0, parity = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  DEVICE void wait_until_empty() { shared().emptied[stage].wait(parity ^ 1); }
  DEVICE void wait_until_filled() { shared().filled[stage].wait(parity); }

  // Every lane arrives, since racecheck cannot see that one may speak for its warp.
  DEVICE void send() {
    shared().filled[stage].arrive_after_cp_async();
    shared().filled[stage].arrive();
    advance();
  }

  DEVICE void release() {
    shared().emptied[stage].arrive();
    advance();
  }

  DEVICE void pass(int stages) {
#pragma unroll 1
    for (; stages; --stages) wait_until_filled(), release();
  }
};

}  // namespace scoring::general
