// Writes a block's part of a row's result.

namespace selection {

// Writes `value(i)` to the places from `first` to `stop` of the block's row of the result.
template <class Value> DEVICE void write_places(const Arguments& args, int first, int stop, Value value) {
  int* out = args.out + own_row() * args.out_row_stride + first * args.out_column_stride;
  const int count = stop - first;
  if (args.out_column_stride == 1 && (reinterpret_cast<uint64_t>(out) | 4 * count) % 16 == 0) {
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < count; i += 4 * blockDim.x)
      *reinterpret_cast<int4*>(out + i) = {value(i), value(i + 1), value(i + 2), value(i + 3)};
  } else {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) out[i * args.out_column_stride] = value(i);
  }
}

// Writes the `count` listed columns' positions out or, if a window follows, with their scores before it.
DEVICE void write_listed(const Arguments& args, const Part& part, int count, Prefix kept) {
  float* carried_scores = args.scores + own_row() * args.score_stride - args.depth;
  int* carried_positions = reinterpret_cast<int*>(carried_scores) - args.depth;
  const auto position = [&](int i) {
    const int column = part.start + shared().columns[i];
    return column < part.carried ? carried_positions[column] : args.first_key + column - part.carried;
  };
  if (part.in_last_window) {
    if (part.blocks > 1) arrive_in_cluster();
    if (part.carried) write_places(args, kept.before, kept.before + count, position);
    else write_places(args, kept.before, kept.before + count, [&](int i) { return part.start + shared().columns[i]; });
    if (kept.total < args.topk && blockIdx.y == 0) write_places(args, kept.total, args.topk, [](int) { return -1; });
    if (part.blocks > 1) wait_in_cluster();  // no block may leave while another reads its memory
    return;
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    part.list[i] = part.own.values[shared().columns[i]], shared().columns[i] = position(i);
  sync(part.blocks);  // nor overwrite what is carried
  const auto carry = [&](int place, float score) {
    carried_scores[place] = score;
    if (args.sample_start && place % SAMPLE_STRIDE == 0)
      carried_scores[args.depth + args.sample_start + (place - args.depth) / SAMPLE_STRIDE] = score;
  };
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    carried_positions[kept.before + i] = shared().columns[i], carry(kept.before + i, part.list[i]);
#pragma unroll 1
  for (int i = kept.total + threadIdx.x; i < args.depth && blockIdx.y == 0; i += blockDim.x)
    carry(i, __int_as_float(NOT_A_NUMBER));
}

}  // namespace selection
