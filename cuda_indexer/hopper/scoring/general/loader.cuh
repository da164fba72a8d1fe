// The loader warpgroup, which sends its block's share of the keys and queries through the ring.

#pragma once

#include "include/ptx/async_copy.cuh"
#include "include/ptx/thread.cuh"
#include "include/warps.cuh"
#include "scoring/general/bands.cuh"
#include "scoring/general/ring.cuh"
#include "scoring/launch.cuh"  // generated from launch.py
#include "scoring/shares.cuh"

namespace scoring::general {

DEVICE void send_keys(const Arguments& args, Ring& ring, int request, const Job& job) {
  const int thread = threadIdx.x % STAGE_VECTORS, lane = lane_index();
  const bool aligned = (reinterpret_cast<uint64_t>(args.keys) | args.key_page_stride) % 16 == 0;
  const int* table = args.block_table + request * args.table_width;
  int pages[KEY_STAGES], offsets[KEY_STAGES];
#pragma unroll
  for (int part = 0; part < KEY_STAGES; ++part) {
    const uint32_t position = args.first_key + min(job.key + part * STAGE_VECTORS + thread, job.end - 1);
    pages[part] = table[position / args.page_keys];
    offsets[part] = position % args.page_keys;
  }
#pragma unroll 1
  for (int part = 0; part < KEY_STAGES; ++part) {
    const int page = min(max(pages[0], 0), args.pages - 1), offset = offsets[0];
#pragma unroll
    for (int later = 1; later < KEY_STAGES; ++later)
      pages[later - 1] = pages[later], offsets[later - 1] = offsets[later];
    ring.wait_until_empty();
    if (thread == 0) shared().jobs[ring.stage] = job;
    if (job.key + part * STAGE_VECTORS + thread - lane < job.end) {
      uint8_t* vectors = shared().vectors[ring.stage];
      const int64_t own = page * args.key_page_stride + offset * DIM;
      cp_async_4(&shared().numbers[ring.stage].scales[thread], args.scales + page * args.scale_page_stride + offset);
      // Key i keeps its chunk c at c ^ (i / 4 % 8), since a fragment reads every fourth key.
      if (aligned) {
#pragma unroll
        for (int four = 0; four < 8; ++four) {
          const int owner = 4 * four + lane / 8, chunk = lane % 8;
          const uint8_t* source = args.keys + __shfl_sync(ALL_LANES, own, owner) + 16 * chunk;
          cp_async_16(vectors + (thread - lane + owner) * DIM + 16 * (chunk ^ four), source);
        }
      } else {
#pragma unroll 1
        for (int byte = 0; byte < DIM; ++byte) vectors[thread * DIM + (byte ^ 16 * (lane / 4))] = args.keys[own + byte];
      }
    }
    ring.send();
  }
}

// Each warp sends one token of each tile. The columns are dealt so that lane i of each four receives token i's
// products.
template <bool SHARES> DEVICE void send_queries(const Arguments& args, Ring& ring, int first_row, int stop_row) {
  constexpr int TERM_CHUNKS = sizeof(Share::terms) / 16, FACTOR_CHUNKS = sizeof(Factors) / 16;
  const int token = threadIdx.x % STAGE_VECTORS / 32, lane = lane_index();
  const int column = lane / 16 * 8 + 2 * token + lane / 8 % 2, place = column * DIM + 16 * (lane % 8 ^ column % 8);
#pragma unroll 1
  for (int row = first_row + token; row < stop_row + token; row += TILE_TOKENS) {
    const uint8_t* queries = opaque(args.q + uint32_t(row * HEADS * DIM + 16 * lane));
    const uint8_t* share = opaque(args.shares + uint32_t(row * SHARE_BYTES + 16 * lane));
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      ring.wait_until_empty();
      Factors& factors = shared().numbers[ring.stage].factors[token];
      if (row < stop_row) {
        uint8_t* target = shared().vectors[ring.stage] + place;
#pragma unroll
        for (int head = 0; head < SLICE_HEADS; head += 4)
          cp_async_16(target + TILE_TOKENS * head * DIM, queries + (slice * SLICE_HEADS + head) * DIM);
        if (SHARES) {
          if (slice == SLICES - 1 && lane < TERM_CHUNKS) cp_async_16(target + STAGE_VECTORS * DIM, share);
          if (lane < FACTOR_CHUNKS)
            cp_async_16(reinterpret_cast<float4*>(&factors) + lane, share + 16 * (TERM_CHUNKS + slice * FACTOR_CHUNKS));
        } else {
          cp_async_4(&factors.weights[lane], args.weights + uint32_t(row * HEADS + lane) + slice * SLICE_HEADS);
          if (slice == SLICES - 1 && lane == 0) cp_async_4(&factors.seen, args.visible + row);
        }
      } else if (lane == 0) {
        factors.seen = 0;
      }
      ring.send();
    }
  }
}

// The first of a band's rows that has no terms, or one far beyond them.
DEVICE int first_without_terms(const Arguments& args, int first_row, int stop_row) {
  int found = 2 * MOST_ROWS;
#pragma unroll
  for (int more = 0; more < GROUP_ROWS; more += 32) {
    const int row = min(first_row + more + lane_index(), stop_row - 1);
    if (shares(args)[row].slices[0].floor == 0) found = min(found, row);
  }
  return __reduce_min_sync(ALL_LANES, found);
}

// Sends the work that lies between two of the band's own costs.
template <bool SHARES>
DEVICE void send_band(const Arguments& args, Ring& ring, const Band& band, int stop_row, int from, int to) {
  const int cost = block_cost(stop_row - band.first_row);
  int stop_quick = args.in_scratch ? stop_row : 0;
  if (SHARES) stop_quick = min(stop_quick, first_without_terms(args, band.first_row, stop_row) - (TILE_TOKENS - 1));
  for (int block = from / cost; block * cost < to; ++block) {
    const int first = band.first_row + max(from - block * cost, 0) * TILE_TOKENS;
    const int stop = min(band.first_row + min(to - block * cost, cost) * TILE_TOKENS, stop_row);
    if (first >= stop) continue;
    send_keys(args, ring, band.request, {first, stop, block * BLOCK_KEYS, band.end, min(stop, stop_quick)});
    send_queries<SHARES>(args, ring, first, stop);
  }
}

// Sends this block's share of the round of groups that starts at `group`.
template <bool SHARES> DEVICE void send_round(const Arguments& args, Ring& ring, int group, int& dealt) {
  const bool in_round = lane_index() < ROUND_GROUPS && (group + lane_index()) * GROUP_ROWS < args.rows;
  const int total = warp_sum(in_round ? shared().group_costs[group + lane_index()] : 0);
  // A round that has some for every block evens out what the earlier ones rounded.
  const bool evens_out = total >= 2 * gridDim.x;
  const int earlier = evens_out ? dealt : 0;
  const auto start = [&](int block) { return share_start(earlier + total, block) - share_start(earlier, block); };
  int from = start(blockIdx.x), to = start(blockIdx.x + 1);  // both count from the row that the search has reached
  if (evens_out) dealt = (dealt + total) % gridDim.x;
  if (from == to) return;
  for (int cost; (cost = shared().group_costs[group]) <= from; ++group) from -= cost, to -= cost;
  for (int row = group * GROUP_ROWS, open_row = row; to > 0 && row < args.rows; row += 32) {
    if (shared().one_band[row / GROUP_ROWS]) open_row = row, row += GROUP_ROWS - 32;
    const Band own = bands_ending_in(args, row, open_row);
    const int through = sum_through_lane(own.cost);
    uint32_t mine = __ballot_sync(ALL_LANES, own.cost && through > from && through - own.cost < to);
    for (; mine; mine &= mine - 1) {
      const int lane = __ffs(mine) - 1;
      const Band band = {__shfl_sync(ALL_LANES, own.first_row, lane), __shfl_sync(ALL_LANES, own.request, lane),
                         __shfl_sync(ALL_LANES, own.end, lane), __shfl_sync(ALL_LANES, own.cost, lane)};
      const int before = __shfl_sync(ALL_LANES, through, lane) - band.cost;
      send_band<SHARES>(args, ring, band, row + lane + 1, max(from - before, 0), min(to - before, band.cost));
    }
    const int passed = __shfl_sync(ALL_LANES, through, 31);
    from -= passed, to -= passed;
  }
}

template <bool SHARES> DEVICE void load(const Arguments& args) {
  Ring ring;
#pragma unroll 1
  for (int group = 0, dealt = 0; group * GROUP_ROWS < args.rows; group += ROUND_GROUPS)
    send_round<SHARES>(args, ring, group, dealt);
  ring.wait_until_empty();
  if (threadIdx.x % STAGE_VECTORS == 0) shared().jobs[ring.stage] = {};
  ring.send();
  cp_async_wait_all();
}

}  // namespace scoring::general
