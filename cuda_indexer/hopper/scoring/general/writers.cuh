// Writes a warp's scores of 64 keys, tile after tile. A lane has two runs of four adjacent ones, for one token.

#pragma once

#include "include/ptx/thread.cuh"
#include "include/warps.cuh"
#include "scoring/general/ring.cuh"
#include "scoring/launch.cuh"  // generated from launch.py

namespace scoring::general {

constexpr int RUN_PITCH = 32;
DEVICE int run_start() { return lane_index() / 4 * 4; }

// The runs of lanes 4 apart make four groups, and one score of each goes to the row's sample. WITH_MAXIMA, the groups'
// maxima follow those four: together they fill a sector, which memory need not read before it is written.
// Scores that the token does not see may count too, which only costs time.
template <bool WITH_MAXIMA> struct Writer {
  static_assert(SAMPLE_STRIDE == 16);
  const Arguments& args;
  float* out;
  int unseen;  // a token that sees no more than this sees none of the warp's keys
  int to_summary;

  static DEVICE bool has_second_run() { return lane_index() & 4; }
  static DEVICE bool has_maximum() { return lane_index() & 8; }

  // The first tile starts at `row`. The band's rows see no more than `end` of the window's keys.
  DEVICE Writer(const Arguments& args, int row, int key, int end)
      : args(args),
        out(args.out + (row + lane_index() % 4) * args.out_stride + key + run_start()),
        unseen(key < end ? args.first_key + key : 0x7FFFFFFF) {
    const int group = (run_start() + has_second_run() * RUN_PITCH) / SAMPLE_STRIDE;
    const int place = key / SAMPLE_STRIDE * (1 + WITH_MAXIMA) + 4 * has_maximum() + group;
    to_summary = args.sample_start + place - (key + run_start());
    if (!args.sample_start || (has_maximum() && !WITH_MAXIMA)) to_summary = 0;
  }

  DEVICE void finish(const float4 (&runs)[2], int seen) {
    float summary = has_second_run() ? runs[1].x : runs[0].x;
    if (WITH_MAXIMA) {
      const float one = greatest(runs[0]), other = greatest(runs[1]);
      float most = fmaxf(has_second_run() ? other : one, __shfl_xor_sync(ALL_LANES, has_second_run() ? one : other, 4));
      most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, 8));
      if (has_maximum()) summary = most;
    }
    store_if(seen > unseen && to_summary, out + to_summary, summary);
    out += TILE_TOKENS * args.out_stride;
  }

  static DEVICE float4 scaled(const float (&sums)[4], float4 scales) {
    return {sums[0] * scales.x, sums[1] * scales.y, sums[2] * scales.z, sums[3] * scales.w};
  }
};

// A row of scratch is aligned, and has room for all of a warp's keys if it has for any.
template <bool WITH_MAXIMA> struct ScratchWriter : Writer<WITH_MAXIMA> {
  using Writer<WITH_MAXIMA>::Writer;

  DEVICE void write(const float (&sums)[2][4], const float4 (&scales)[2], int seen) {
    const float4 runs[2] = {this->scaled(sums[0], scales[0]), this->scaled(sums[1], scales[1])};
    store_if(seen > this->unseen, this->out, runs[0]);
    store_if(seen > this->unseen, this->out + RUN_PITCH, runs[1]);
    this->finish(runs, seen);
  }
};

// Writes only the scores that a token sees, to any address.
template <bool WITH_MAXIMA> struct ExactWriter : Writer<WITH_MAXIMA> {
  using Writer<WITH_MAXIMA>::Writer;

  DEVICE void write(const float (&sums)[2][4], const float4 (&scales)[2], int seen) {
    const float4 runs[2] = {this->scaled(sums[0], scales[0]), this->scaled(sums[1], scales[1])};
    const int count = max(min(seen, this->args.stop_key) - this->unseen, 0) - run_start();
    const bool aligned = (reinterpret_cast<uint64_t>(this->args.out) | 4 * this->args.out_stride) % 16 == 0;
    store_run(this->out, runs[0], count, aligned);
    store_run(this->out + RUN_PITCH, runs[1], count - RUN_PITCH, aligned);
    this->finish(runs, seen);
  }
};

}  // namespace scoring::general
