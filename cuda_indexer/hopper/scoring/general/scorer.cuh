// The scorer warpgroups, which multiply what the ring brings and write the scores.

#pragma once

#include "include/ptx/numbers.cuh"
#include "include/ptx/thread.cuh"
#include "include/ptx/wgmma.cuh"
#include "scoring/general/ring.cuh"
#include "scoring/general/writers.cuh"
#include "scoring/launch.cuh"  // generated from launch.py
#include "scoring/rows.cuh"
#include "scoring/shares.cuh"

namespace scoring::general {

// A warp's 64 keys. Row r of matrix m is key 4r + m, which gives each lane two runs of four adjacent scores.
struct Keys {
  uint32_t matrices[4][4][4];
  float4 scales[2];

  DEVICE void take(int stage, int first) {
    const int row = lane_index() % 16;
#pragma unroll
    for (int matrix = 0; matrix < 4; ++matrix)
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const int chunk = (2 * step + lane_index() / 16) ^ row % 8;
        ldmatrix_x4(matrices[matrix][step], shared().vectors[stage] + (first + 4 * row + matrix) * DIM + 16 * chunk);
      }
    const float* stored = shared().numbers[stage].scales + first + run_start();
#pragma unroll
    for (int run = 0; run < 2; ++run) scales[run] = *reinterpret_cast<const float4*>(stored + run * RUN_PITCH);
  }
};

// How a tile's products are summed. FLOORED serves every kind of token, and gives each the bits of its own way.
enum class Way { RELU, MAGNITUDES, FLOORED };
template <Way WAY> constexpr int WIDEST = WAY == Way::RELU ? 64 : 72;  // of its products, in columns

DEVICE const Factors& own_factors(int stage) { return shared().numbers[stage].factors[lane_index() % 4]; }

// The tensor cores take half of the register file's bandwidth, and the sums are short of it. So the two products that
// share a weight are adjacent, and the second finds it in the operand cache.
template <Way WAY>
DEVICE void add_half(float (&chains)[2][2], const float* products, const Factors& factors, int half) {
#pragma unroll
  for (int i = 0; i < 16; ++i)
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const float product = products[i / 2 * 4 + 2 * run + i % 2];
      const float active =
          WAY == Way::RELU ? relu(product) : fabsf(WAY == Way::FLOORED ? at_least(factors.floor, product) : product);
      const int head = 16 * half + i;
      chains[run][i % 2] = fmaf(active, factors.weights[head], head > 1 ? chains[run][i % 2] : 0.0f);
    }
}

DEVICE void load_weights(Factors& factors, int stage, int half) {
#pragma unroll
  for (int head = 16 * half; head < 16 * half + 16; head += 4)
    *reinterpret_cast<float4*>(factors.weights + head) =
        *reinterpret_cast<const float4*>(own_factors(stage).weights + head);
}

// Waits for a stage, and takes the weights of a slice's first half. After a job's last slice, they are not used.
DEVICE void await_slice(Ring& ring, Factors& factors) {
  ring.wait_until_filled();
  load_weights(factors, ring.stage, 0);
}

// Adds each lane's weighted sums over a slice, whose first product has begun, and awaits the next. Half of it is summed
// while the tensor cores work on another. `meanwhile` runs while they work on the first, before any sum is overwritten.
template <Way WAY, int SECOND_COLUMNS, bool BEGINS_NEXT, class Work>
DEVICE void sum_slice(Ring& ring, const Keys& keys, float (&first)[32], Factors& factors, float (&sums)[2][4],
                      int slice, Work meanwhile) {
  float second[SECOND_COLUMNS / 2];  // past 64 columns, the products of the lane's two terms
  wgmma_claim(second, 1 + BEGINS_NEXT);
  Ring own = ring;
  ring.advance();
  const uint8_t* columns = shared().vectors[own.stage];
#pragma unroll
  for (int matrix = 0; matrix < 4; ++matrix) {
    float chains[2][2];  // with fewer, the compiler puts sums off for want of parallel work, and runs out of registers
    wgmma_async(second, keys.matrices[matrix], columns + 64 * DIM);
    if (matrix == 0) {
      const Factors& stored = own_factors(own.stage);
      load_weights(factors, own.stage, 1);
      meanwhile();
      if (!BEGINS_NEXT) factors.seen = stored.seen;
      if (WAY == Way::FLOORED) factors.floor = stored.floor;
      if (SECOND_COLUMNS > 64)
        factors.term_scales[0] = stored.term_scales[0], factors.term_scales[1] = stored.term_scales[1];
    }
    wgmma_wait<1>(first);
    add_half<WAY>(chains, first, factors, 0);
    if (matrix == 3) await_slice(ring, factors);
    if (matrix < 3 || BEGINS_NEXT) {
      wgmma_async(first, keys.matrices[(matrix + 1) % 4], matrix < 3 ? columns : shared().vectors[ring.stage]);
      wgmma_wait<1>(second);
    } else {
      wgmma_wait<0>(second);
    }
    add_half<WAY>(chains, second, factors, 1);
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      float (&pair)[2] = chains[run];
#pragma unroll
      for (int i = 0; i < 2; ++i)
        if (SECOND_COLUMNS > 64 && slice == SLICES - 1)
          pair[i] = fmaf(second[32 + 2 * run + i], factors.term_scales[i], pair[i]);
      sums[run][matrix] = slice ? sums[run][matrix] + (pair[0] + pair[1]) : pair[0] + pair[1];
    }
  }
  own.release();
}

// Scores the tiles from `row` on that start before `stop_row` into scratch, and returns the row after them.
// ptxas overlaps no products at all if one is under way at a loop's end, so the tensor cores drain after each tile.
template <Way WAY, class Writer>
DEVICE int score_quickly(Ring& ring, const Keys& keys, Writer writer, int row, int stop_row) {
  Factors factors;
  float first[32] = {}, sums[2][4] = {};
  factors.seen = 0;  // a tile is written during the next, and the first follows one that sees nothing
  const auto write_tile = [&] { writer.write(sums, keys.scales, factors.seen); };
  await_slice(ring, factors);
#pragma unroll 1
  for (; row < stop_row; row += TILE_TOKENS) {
    wgmma_async(first, keys.matrices[0], shared().vectors[ring.stage]);
    if constexpr (SLICES > 1) {
      sum_slice<WAY, 64, true>(ring, keys, first, factors, sums, 0, write_tile);
      sum_slice<WAY, WIDEST<WAY>, false>(ring, keys, first, factors, sums, 1, [] {});
    } else {
      sum_slice<WAY, WIDEST<WAY>, false>(ring, keys, first, factors, sums, 0, write_tile);
    }
  }
  write_tile();
  return row;
}

// Scores any tiles. It takes a slice a round, or ptxas would run out of registers.
template <Way WAY, class Writer> DEVICE void score_plainly(Ring& ring, const Keys& keys, Writer writer, int tiles) {
  Factors factors;
  float first[32] = {}, sums[2][4] = {};
  await_slice(ring, factors);
#pragma unroll 1
  for (uint32_t slice = 0; slice < tiles * SLICES; ++slice) {
    wgmma_async(first, keys.matrices[0], shared().vectors[ring.stage]);
    sum_slice<WAY, WIDEST<WAY>, false>(ring, keys, first, factors, sums, slice % SLICES, [] {});
    if (slice % SLICES == SLICES - 1) writer.write(sums, keys.scales, factors.seen);
  }
}

template <bool SHARES, bool WITH_MAXIMA> DEVICE void score(const Arguments& args, int warp) {
  Ring ring;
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
      ring.pass(SLICES * ceil_div(job.stop_row - job.first_row, TILE_TOKENS));
      continue;
    }
    // Each way has its own loop. Where two branches of one loop meet, ptxas takes all four matrices' sums for one.
    const int key = job.key + 64 * warp;
    int row = job.first_row;
    if (row < job.stop_quick) {
      const ScratchWriter<WITH_MAXIMA> writer(args, row - TILE_TOKENS, key, job.end);
      row = score_quickly<SHARES ? Way::MAGNITUDES : Way::RELU>(ring, keys, writer, row, job.stop_quick);
    }
    if (row < job.stop_row) {
      const ExactWriter<WITH_MAXIMA> writer(args, row, key, job.end);
      score_plainly<SHARES ? Way::FLOORED : Way::RELU>(ring, keys, writer, ceil_div(job.stop_row - row, TILE_TOKENS));
    }
  }
}

}  // namespace scoring::general
