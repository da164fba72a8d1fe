// The general scorer's sizes, and the ring of shared memory between its loader and its scorers.

#pragma once

#include "include/ptx/async_copy.cuh"
#include "include/ptx/thread.cuh"
#include "scoring/launch.cuh"  // generated from launch.py
#include "scoring/shares.cuh"

namespace scoring::general {

constexpr int STAGES = 12;
constexpr int STAGE_VECTORS = 128;  // keys, or tokens times heads
constexpr int TILE_TOKENS = STAGE_VECTORS / HEADS;
constexpr int KEY_STAGES = 4, BLOCK_KEYS = KEY_STAGES * STAGE_VECTORS;
constexpr int SCORER_WARPS = 8, LOADER_WARPS = 4;
constexpr int GROUP_ROWS = 128;
// The blocks share out 8 MiB of queries at a time, which stay in the L2 cache while every key goes by.
constexpr int ROUND_GROUPS = (8 << 20) / (GROUP_ROWS * HEADS * DIM);
constexpr int TILE_SHARES = STAGE_VECTORS / SHARE_HEADS;
constexpr int WEIGHT_PITCH = sizeof(Factors) / 4;
static_assert(WEIGHT_PITCH % 32 == 4, "it staggers the lanes' weights across the banks");
static_assert(GENERAL_THREADS == 32 * (SCORER_WARPS + LOADER_WARPS) && DIM == 128);
static_assert(HEADS == 32 || HEADS == 64, "a token's heads must lie in one lane or two");

// Sent with a block's first keys. Keys count from `first_key`.
struct alignas(16) Job {
  int first_row, stop_row, key, end;
};

struct Shared {
  uint8_t vectors[STAGES][(STAGE_VECTORS + 2 * TILE_SHARES) * DIM];  // the shares' terms follow the queries
  alignas(16) float factors[STAGES][4 * WEIGHT_PITCH];  // the keys' scales, or the queries' `Factors`
  int visible[STAGES][4];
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

  DEVICE void send() {
    shared().filled[stage].arrive_after_cp_async();
    __syncwarp();
    if (lane_index() == 0) shared().filled[stage].arrive();
    advance();
  }

  DEVICE void release() {
    __syncwarp();
    if (lane_index() == 0) shared().emptied[stage].arrive();
    advance();
  }

  DEVICE void pass(int stages) {
#pragma unroll 1
    for (; stages; --stages) wait_until_filled(), release();
  }
};

}  // namespace scoring::general
