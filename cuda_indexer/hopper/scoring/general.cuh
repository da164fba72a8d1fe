// Scores any query rows against paged keys.
//
// One block runs on each multiprocessor. Its loader warpgroup sends 512 keys through a ring of shared memory, then
// tiles of the queries that see them. Two scorer warpgroups hold those keys in registers, as the rows of a matrix, and
// multiply each tile by them. A score depends on its own query and key alone.

#pragma once

#include "include/ptx/async_copy.cuh"
#include "include/ptx/dependent_launch.cuh"
#include "include/ptx/numbers.cuh"
#include "include/ptx/thread.cuh"
#include "include/ptx/wgmma.cuh"
#include "include/shared_size.cuh"
#include "include/warps.cuh"
#include "scoring/launch.cuh"  // generated from launch.py
#include "scoring/rows.cuh"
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
constexpr int LOAD_COST = 3;      // reading a block of keys takes as long as scoring this many tiles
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

// Adjacent rows of one request, within a group, of which the last sees the most keys.
struct Band {
  int first_row, request, end, cost;
};

DEVICE int block_cost(int rows) { return max(ceil_div(rows, TILE_TOKENS), LOAD_COST); }

// Gives each lane the band that ends at its row of these 32; where none does, the cost is 0.
DEVICE Band bands_ending_in(const Arguments& args, int first_row, int& open_row) {
  const int row = first_row + lane_index(), end = scored_keys(args, row), next_end = scored_keys(args, row + 1);
  const int request = args.request_ids[min(row, args.rows - 1)];
  const int next_request = args.request_ids[min(row + 1, args.rows - 1)];
  const bool ends = request != next_request || end == 0 || next_end < end || (row + 1) % GROUP_ROWS == 0;
  const uint32_t endings = __ballot_sync(ALL_LANES, ends), earlier = endings & ((1u << lane_index()) - 1);
  const int start = earlier ? first_row + 32 - __clz(earlier) : open_row;
  if (endings) open_row = first_row + 32 - __clz(endings);
  return {start, request, end, ends ? ceil_div(end, BLOCK_KEYS) * block_cost(row + 1 - start) : 0};
}

// The cost of a group that is one band, or has nothing to score, as most are in a prefill. Otherwise -1.
DEVICE int plain_cost(const Arguments& args, int first_row) {
  if (first_row + GROUP_ROWS > args.rows) return -1;
  const int first = first_row + 4 * lane_index(), request = args.request_ids[first_row];
  const int least = args.visible[first_row], most = args.visible[first_row + GROUP_ROWS - 1];
  bool rises = true;
#pragma unroll
  for (int i = 0, row = first; i < 4; ++i, ++row)
    rises &= args.request_ids[row] == request & args.visible[row] >= args.visible[max(row - 1, first_row)];
  const int end = scored_of(args, most);
  if (__ballot_sync(ALL_LANES, !rises) || (end && !scored_of(args, least))) return -1;
  return ceil_div(end, BLOCK_KEYS) * block_cost(GROUP_ROWS);
}

// Every block costs the whole launch, so that each can take an equal share of it with no queue between them.
DEVICE void cost_groups(const Arguments& args) {
#pragma unroll 1
  for (int row = 16 * threadIdx.x; row < args.rows; row += 16 * GENERAL_THREADS)
    prefetch_l2(args.visible + row), prefetch_l2(args.request_ids + row);
#pragma unroll 1
  for (int group = warp_index(); group * GROUP_ROWS < args.rows; group += GENERAL_THREADS / 32) {
    int cost = plain_cost(args, group * GROUP_ROWS);
    if (lane_index() == 0) shared().one_band[group] = cost >= 0;
    if (cost < 0) {
      int open_row = group * GROUP_ROWS;
      cost = 0;
#pragma unroll
      for (int row = 0; row < GROUP_ROWS; row += 32)
        cost += bands_ending_in(args, group * GROUP_ROWS + row, open_row).cost;
      cost = warp_sum(cost);
    }
    if (lane_index() == 0) shared().group_costs[group] = cost;
  }
}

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
      cp_async_4(&shared().factors[ring.stage][thread], args.scales + page * args.scale_page_stride + offset);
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

// Each warp copies one share.
DEVICE void copy_shares(const Share* tile, int stage, int vectors) {
  constexpr int TERM_CHUNKS = sizeof(Share::terms) / 16;
  const int share = threadIdx.x % STAGE_VECTORS / 32, chunk = lane_index(), column = 2 * share + chunk / 8;
  void* target = &shared().factors[stage][share * WEIGHT_PITCH + 4 * (chunk - TERM_CHUNKS)];
  if (chunk < TERM_CHUNKS) target = shared().vectors[stage] + (STAGE_VECTORS + column) * DIM + 16 * (chunk % 8 ^ column);
  if (share * SHARE_HEADS < vectors && 16 * chunk < SHARE_BYTES)
    cp_async_16(target, reinterpret_cast<const uint8_t*>(tile + share) + 16 * chunk);
}

// The columns are dealt so that lane i of each four receives the products of vectors 32i to 32i + 31.
template <bool SHARES> DEVICE void send_queries(const Arguments& args, Ring& ring, int row, int stop_row) {
  const int thread = threadIdx.x % STAGE_VECTORS, vectors = (stop_row - row) * HEADS;
  const int64_t first = int64_t(row) * HEADS;
  const uint8_t* source = args.q + first * DIM + 16 * thread;
  ring.wait_until_empty();
#pragma unroll
  for (int sixteen = 0; sixteen < 8; ++sixteen) {
    const int column = 64 * (sixteen % 2) + 8 * (thread / 16) + 2 * (sixteen / 2) + thread / 8 % 2;
    uint8_t* target = shared().vectors[ring.stage] + column * DIM + 16 * (thread % 8 ^ column % 8);
    if (16 * sixteen < vectors) cp_async_16(target, source + 16 * sixteen * DIM);
  }
  if (SHARES)
    copy_shares(shares(args) + row * (HEADS / SHARE_HEADS), ring.stage, vectors);
  else if (thread < vectors)
    cp_async_4(&shared().factors[ring.stage][thread / 32 * WEIGHT_PITCH + thread % 32], args.weights + first + thread);
  if (thread < min(TILE_TOKENS, stop_row - row))
    cp_async_4(&shared().visible[ring.stage][thread], args.visible + row + thread);
  ring.send();
}

// Sends the work that lies between two of the band's own costs.
template <bool SHARES>
DEVICE void send_band(const Arguments& args, Ring& ring, const Band& band, int stop_row, int from, int to) {
  const int cost = block_cost(stop_row - band.first_row);
  for (int block = from / cost; block * cost < to; ++block) {
    const int first = band.first_row + max(from - block * cost, 0) * TILE_TOKENS;
    const int stop = min(band.first_row + min(to - block * cost, cost) * TILE_TOKENS, stop_row);
    if (first >= stop) continue;
    send_keys(args, ring, band.request, {first, stop, block * BLOCK_KEYS, band.end});
    for (int row = first; row < stop; row += TILE_TOKENS) send_queries<SHARES>(args, ring, row, stop);
  }
}

// Sends this block's share of the round of groups that starts at `group`.
template <bool SHARES> DEVICE void send_round(const Arguments& args, Ring& ring, int group) {
  const bool in_round = lane_index() < ROUND_GROUPS && (group + lane_index()) * GROUP_ROWS < args.rows;
  const int total = warp_sum(in_round ? shared().group_costs[group + lane_index()] : 0);
  // Both count from the row that the search has reached.
  int from = share_start(total, blockIdx.x), to = share_start(total, blockIdx.x + 1);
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
  for (int group = 0; group * GROUP_ROWS < args.rows; group += ROUND_GROUPS) send_round<SHARES>(args, ring, group);
  ring.wait_until_empty();
  if (threadIdx.x % STAGE_VECTORS == 0) shared().jobs[ring.stage] = {};
  ring.send();
  cp_async_wait_all();
}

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

template <bool SHARES, bool WITH_MAXIMA> DEVICE void run(const Arguments& args) {
  if (threadIdx.x < STAGES) {
    shared().filled[threadIdx.x].init(33 * LOADER_WARPS);
    shared().emptied[threadIdx.x].init(SCORER_WARPS);
  }
  pdl_wait_and_trigger();
  prefetch_table(args);
  cost_groups(args);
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
