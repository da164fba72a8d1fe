// The scorer warpgroups, which multiply what the ring brings and write the scores.

#pragma once

#include "include/ptx/numbers.cuh"
#include "include/ptx/thread.cuh"
#include "include/ptx/wgmma.cuh"
#include "scoring/general/ring.cuh"
#include "scoring/launch.cuh"  // generated from launch.py
#include "scoring/rows.cuh"
#include "scoring/shares.cuh"

namespace scoring::general {

// A warp's 64 keys. Row r of matrix m is key 4r + m, which gives each lane runs of four adjacent scores.
struct Keys {
  static constexpr int RUNS = HEADS == 32 ? 2 : 1;
  uint32_t matrices[4][4][4];
  float4 scales[RUNS];

  static DEVICE int run_start(int run) { return 4 * (lane_index() / 4 + 8 * (RUNS == 2 ? run : lane_index() % 2)); }

  DEVICE void take(int stage, int first) {
    const int row = lane_index() % 16;
#pragma unroll
    for (int matrix = 0; matrix < 4; ++matrix)
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const int chunk = (2 * step + lane_index() / 16) ^ row % 8;
        ldmatrix_x4(matrices[matrix][step], shared().vectors[stage] + (first + 4 * row + matrix) * DIM + 16 * chunk);
      }
#pragma unroll
    for (int run = 0; run < RUNS; ++run)
      scales[run] = *reinterpret_cast<const float4*>(&shared().factors[stage][first + run_start(run)]);
  }
};

// Half a tile's each. With SHARES, the second half also has the products of each lane's two terms.
template <bool SHARES> struct Products {
  float first[32], second[SHARES ? 36 : 32];
};

DEVICE const Factors& own_factors(int stage) {
  return reinterpret_cast<const Factors*>(shared().factors[stage])[lane_index() % 4];
}

// Each lane's weighted sums over its 32 heads. Half a tile is summed while the tensor cores work on the next, and
// `meanwhile` runs while they work on the first, before any sum is overwritten.
template <bool SHARES, class Activation, class Work>
DEVICE void sum_heads(const Keys& keys, int stage, Products<SHARES>& products, float (&sums)[2][4],
                      Activation activate, Work meanwhile) {
  const uint8_t* columns = shared().vectors[stage];
  wgmma_async(products.first, keys.matrices[0], columns);
  const Factors factors = own_factors(stage);
  float chains[4];  // with fewer, the compiler puts sums off for want of parallel work, and runs out of registers
  const auto add_half = [&](int half, const float* values) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int head = 16 * half + i / 4 * 2 + i % 2;
      chains[i % 4] = fmaf(activate(values[i]), factors.weights[head], head > 1 ? chains[i % 4] : 0.0f);
    }
  };
#pragma unroll
  for (int matrix = 0; matrix < 4; ++matrix) {
    wgmma_async(products.second, keys.matrices[matrix], columns + 64 * DIM);
    if (matrix == 0) meanwhile();
    wgmma_wait<1>(products.first);
    add_half(0, products.first);
    if (matrix < 3) {
      wgmma_async(products.first, keys.matrices[matrix + 1], columns);
      wgmma_wait<1>(products.second);
    } else {
      wgmma_wait<0>(products.second);
    }
    add_half(1, products.second);
    if constexpr (SHARES) {
#pragma unroll
      for (int i = 0; i < 4; ++i) chains[i] = fmaf(products.second[32 + i], factors.term_scales[i % 2], chains[i]);
    }
    sums[0][matrix] = chains[0] + chains[1], sums[1][matrix] = chains[2] + chains[3];
  }
}

// The runs of a group lie in lanes 4 apart. Scores that the token does not see count too, which only costs a read.
DEVICE float group_maximum(float4 run) {
  static_assert(SAMPLE_STRIDE == 16);
  float most = fmaxf(fmaxf(run.x, run.y), fmaxf(run.z, run.w));
#pragma unroll
  for (int distance = 4; distance <= 8; distance *= 2) most = fmaxf(most, __shfl_xor_sync(ALL_LANES, most, distance));
  return most;
}

// Writes those of a token's scores, from the warp's `key` on, that it sees.
template <bool WITH_MAXIMA>
DEVICE void write_scores(const Arguments& args, const Keys& keys, float (&sums)[2][4], float* out, int key, int seen) {
  if (Keys::RUNS == 1) {
    const bool odd = lane_index() % 2;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[0][i] = (odd ? sums[1][i] : sums[0][i]) + __shfl_xor_sync(ALL_LANES, odd ? sums[0][i] : sums[1][i], 1);
  }
  const bool aligned = (reinterpret_cast<uint64_t>(args.out) | 4 * args.out_stride) % 16 == 0;
  const int count = min(seen, args.stop_key) - args.first_key - key;
#pragma unroll
  for (int run = 0; run < Keys::RUNS; ++run) {
    const int start = Keys::run_start(run);
    const float4 scales = keys.scales[run];
    const float (&own)[4] = sums[run];
    const float4 scores = {own[0] * scales.x, own[1] * scales.y, own[2] * scales.z, own[3] * scales.w};
    const int to_sample = distance_to_sample(args, key + start);
    store_run(out + start, scores, count - start, aligned, to_sample);
    if (WITH_MAXIMA)
      store_if(to_sample && count > start, out + start + to_sample + args.sample_to_maxima, group_maximum(scores));
  }
}

// How a tile's products are summed. FLOORED serves every kind of share, and gives each the bits of its own way.
enum class Way { RELU, MAGNITUDES, FLOORED };

// Scores the tiles from `row` on for as long as they go this way, and returns the row after them.
template <Way WAY, bool WITH_MAXIMA, bool SHARES>
DEVICE int score_tiles(const Arguments& args, Ring& ring, const Keys& keys, Products<SHARES>& products, int key,
                       int row, int stop_row) {
  // A tile is written during the next. The first follows one that sees nothing.
  const int token = lane_index() % 4 * 32 / HEADS;
  float* out = args.out + (row + token - TILE_TOKENS) * args.out_stride + key;
  float sums[2][4] = {};
  int seen = 0;
  const auto write_tile = [&] {
    write_scores<WITH_MAXIMA>(args, keys, sums, out, key, seen), out += TILE_TOKENS * args.out_stride;
  };
#pragma unroll 1
  for (; row < stop_row; row += TILE_TOKENS) {
    ring.wait_until_filled();
    const float floor = own_factors(ring.stage).floor;
    if (SHARES && (__ballot_sync(ALL_LANES, floor == 0) != 0) != (WAY == Way::FLOORED)) break;
    const auto activate = [&](float product) {
      return WAY == Way::RELU ? relu(product) : fabsf(WAY == Way::FLOORED ? at_least(floor, product) : product);
    };
    sum_heads(keys, ring.stage, products, sums, activate, write_tile);
    seen = row + token < stop_row ? shared().visible[ring.stage][token] : 0;
    ring.release();
  }
  write_tile();
  return row;
}

template <bool SHARES, bool WITH_MAXIMA> DEVICE void score(const Arguments& args, int warp) {
  Ring ring;
  Products<SHARES> products = {};
  while (true) {
    ring.wait_until_filled();
    const Job job = shared().jobs[ring.stage];
    if (job.first_row == job.stop_row) return;
    Keys keys;
    ring.pass(warp / 2);
    ring.wait_until_filled();
    keys.take(ring.stage, warp % 2 * 64);
    ring.release();
    ring.pass(KEY_STAGES - 1 - warp / 2);
    if (job.key + warp / 4 * (BLOCK_KEYS / 2) >= job.end) {  // this warpgroup has no keys
      ring.pass(ceil_div(job.stop_row - job.first_row, TILE_TOKENS));
      continue;
    }
    const int key = job.key + 64 * warp;
    if constexpr (SHARES) {
      // Each way has its own loop. Where two branches of one loop meet, ptxas takes all four matrices' sums for one.
#pragma unroll 1
      for (int row = job.first_row; row < job.stop_row;) {
        row = score_tiles<Way::MAGNITUDES, WITH_MAXIMA>(args, ring, keys, products, key, row, job.stop_row);
        if (row < job.stop_row)
          row = score_tiles<Way::FLOORED, WITH_MAXIMA>(args, ring, keys, products, key, row, job.stop_row);
      }
    } else {
      score_tiles<Way::RELU, WITH_MAXIMA>(args, ring, keys, products, key, job.first_row, job.stop_row);
    }
  }
}

}  // namespace scoring::general
