// Scores any query rows against paged keys.
//
// One block runs on each multiprocessor. Its loader warpgroup sends 512 keys through a ring of shared memory, then
// tiles of the queries that see them. Two scorer warpgroups hold those keys in registers, as the rows of a matrix, and
// multiply each tile by them. A score depends on its own query and key alone.

#pragma once

#include "include/ptx/dependent_launch.cuh"
#include "include/ptx/thread.cuh"
#include "include/shared_size.cuh"
#include "scoring/general/bands.cuh"
#include "scoring/general/loader.cuh"
#include "scoring/general/ring.cuh"
#include "scoring/general/scorer.cuh"
#include "scoring/launch.cuh"  // generated from launch.py
#include "scoring/rows.cuh"

namespace scoring::general {

template <bool SHARES, bool WITH_MAXIMA> DEVICE void run(const Arguments& args) {
  if (threadIdx.x < STAGES) {
    shared().filled[threadIdx.x].init(2 * 32 * LOADER_WARPS);  // each thread, and its copies
    shared().emptied[threadIdx.x].init(32 * SCORER_WARPS);
  }
  if (!SHARES) pdl_wait_and_trigger();
  prefetch_table(args);
  cost_groups(args);
  if (SHARES) pdl_wait_and_trigger();  // prepare_shares came earlier, and has waited for the plan
  __syncthreads();
  const int warp = warp_index();
  if (warp >= SCORER_WARPS) {
    setmaxnreg_dec<56>();
    load<SHARES>(args);
  } else {
    setmaxnreg_inc<224>();  // with 216 they spill
    score<SHARES, WITH_MAXIMA>(args, warp);
  }
}

}  // namespace scoring::general

#define GENERAL_KERNEL(name, ...)                     \
  EXPORT_SHARED_SIZE(name, scoring::general::Shared); \
  KERNEL(scoring::GENERAL_THREADS) name(const scoring::Arguments args) { scoring::general::run<__VA_ARGS__>(args); }

GENERAL_KERNEL(score_keys, false, false)
GENERAL_KERNEL(score_keys_with_maxima, false, true)
GENERAL_KERNEL(score_shares, true, false)
GENERAL_KERNEL(score_shares_with_maxima, true, true)
