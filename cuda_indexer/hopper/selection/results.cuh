// Writes a block's part of a row's result: positions and, WITH_SCORES, their scores.

#pragma once

#include "include/ptx/cluster.cuh"
#include "selection/shared.cuh"

namespace selection {

// Writes `value(i)` to the places from `first` to `stop` of a row. Scores travel as their bits.
template <class Value> DEVICE void write_places(int* row, int64_t stride, int first, int stop, Value value) {
  int* out = row + first * stride;
  const int count = stop - first;
  if (stride == 1 && (reinterpret_cast<uint64_t>(out) | 4 * count) % 16 == 0) {
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < count; i += 4 * blockDim.x)
      *reinterpret_cast<int4*>(out + i) = {value(i), value(i + 1), value(i + 2), value(i + 3)};
  } else {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) out[i * stride] = value(i);
  }
}

template <class Position> DEVICE void write_positions(const Arguments& args, int first, int stop, Position position) {
  write_places(args.out + own_row() * args.out_row_stride, args.out_column_stride, first, stop, position);
}

template <class Score> DEVICE void write_scores(const Arguments& args, int first, int stop, Score score) {
  int* row = reinterpret_cast<int*>(args.scores_out + own_row() * args.scores_out_row_stride);
  write_places(row, args.scores_out_column_stride, first, stop, [&](int i) { return __float_as_int(score(i)); });
}

DEVICE void pad_scores(const Arguments& args, int first) {
  write_scores(args, first, args.topk, [](int) { return from_ordinal(-INFINITE); });
}

// A row within the top k keeps every key. Its scores come a window at a time.
template <bool WITH_SCORES> DEVICE void write_short_row(const Arguments& args, int seen) {
  if (args.first_key == 0) write_positions(args, 0, args.topk, [&](int i) { return i < seen ? i : -1; });
  if (!WITH_SCORES) return;
  const float* scores = args.scores + own_row() * args.score_stride;
  if (seen > args.first_key)
    write_scores(args, args.first_key, min(seen, args.stop_key), [&](int i) { return scores[i]; });
  if (args.first_key == 0) pad_scores(args, max(seen, 0));
}

// Writes the `count` listed columns' positions out or, if a window follows, with their scores before it.
template <bool WITH_SCORES> DEVICE void write_listed(const Arguments& args, const Part& part, int count, Prefix kept) {
  float* carried_scores = args.scores + own_row() * args.score_stride - args.depth;
  int* carried_positions = reinterpret_cast<int*>(carried_scores) - args.depth;
  const auto position = [&](int i) {
    const int column = part.start + shared().columns[i];
    return column < part.carried ? carried_positions[column] : args.first_key + column - part.carried;
  };
  if (part.in_last_window) {
    if (part.carried) write_positions(args, kept.before, kept.before + count, position);
    else
      write_positions(args, kept.before, kept.before + count, [&](int i) { return part.start + shared().columns[i]; });
    if (kept.total < args.topk && blockIdx.y == 0) write_positions(args, kept.total, args.topk, [](int) { return -1; });
    if (WITH_SCORES) {
      write_scores(args, kept.before, kept.before + count, [&](int i) { return part.own.values[shared().columns[i]]; });
      if (blockIdx.y == 0) pad_scores(args, kept.total);
    }
    return;
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    shared().values[i] = part.own.values[shared().columns[i]], shared().columns[i] = position(i);
  sync(part.blocks);  // no block may overwrite what is carried while another reads it
  const auto carry = [&](int place, float score) {
    carried_scores[place] = score;
    if (args.sample_start && place % SAMPLE_STRIDE == 0)
      carried_scores[args.depth + args.sample_start + (place - args.depth) / SAMPLE_STRIDE] = score;
  };
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    carried_positions[kept.before + i] = shared().columns[i], carry(kept.before + i, shared().values[i]);
#pragma unroll 1
  for (int i = kept.total + threadIdx.x; i < args.depth && blockIdx.y == 0; i += blockDim.x) carry(i, not_a_number());
}

}  // namespace selection
