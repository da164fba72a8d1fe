// Quantises keys into the cache, and queries into scratch. Eight lanes take a vector of 128.

#include "include/ptx/dependent_launch.cuh"
#include "include/ptx/numbers.cuh"
#include "include/warps.cuh"
#include "quantization/launch.cuh"  // generated from launch.py

namespace quantization {

constexpr int OWN = DIM / LANES;  // a lane's share of a vector

struct Quantized {
  alignas(16) uint32_t codes[OWN / 4];
  float scale;
};

DEVICE bool is_aligned(const void* pointer) { return reinterpret_cast<uint64_t>(pointer) % 16 == 0; }

DEVICE float widen(uint16_t bits, int format) {
  return format == BF16 ? __int_as_float(uint32_t(bits) << 16) : half_to_float(bits);
}

DEVICE float read(const uint8_t* base, int64_t index, int format) {
  if (format == FP32) return reinterpret_cast<const float*>(base)[index];
  return widen(reinterpret_cast<const uint16_t*>(base)[index], format);
}

DEVICE Quantized quantize(const uint8_t* base, int64_t first, int64_t stride, int format, bool power_of_two) {
  float values[OWN];
  if (format != FP32 && stride == 1 && is_aligned(base + 2 * first)) {
#pragma unroll
    for (int i = 0; i < OWN; i += 8) {
      const int4 eight = *reinterpret_cast<const int4*>(base + 2 * (first + i));
      const int pairs[4] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
      for (int j = 0; j < 8; ++j) values[i + j] = widen(pairs[j / 2] >> j % 2 * 16, format);
    }
  } else {
#pragma unroll
    for (int i = 0; i < OWN; ++i) values[i] = read(base, first + i * stride, format);
  }

  // As integers, magnitudes keep their order and NaN tops them all.
  int largest = __float_as_int(MIN_AMAX);
#pragma unroll
  for (int i = 0; i < OWN; ++i) largest = max(largest, __float_as_int(values[i]) & 0x7FFFFFFF);
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2)
    largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, distance));

  Quantized result;
  if (power_of_two) {
    // 448 is 1.75 * 2^8, so a mantissa above 1.75 must carry into the exponent.
    const uint32_t bits = ((largest + 0x1FFFFFu) & 0x7F800000) - (8 << 23);
    result.scale = __int_as_float(bits);
#pragma unroll
    for (int i = 0; i < OWN; ++i) values[i] *= __int_as_float((254 << 23) - bits);
  } else {
    result.scale = __int_as_float(largest) / 448.0f;
#pragma unroll
    for (int i = 0; i < OWN; ++i) values[i] /= result.scale;
  }
#pragma unroll
  for (int i = 0; i < OWN; i += 4)
    result.codes[i / 4] = to_fp8_pair(values[i], values[i + 1]) | to_fp8_pair(values[i + 2], values[i + 3]) << 16;
  if (largest >= 0x7F800000) result.scale = __int_as_float(0x7FC00000);
  return result;
}

DEVICE void write_codes(uint8_t* target, const Quantized& quantized) {
  if (is_aligned(target)) {
    *reinterpret_cast<int4*>(target) = *reinterpret_cast<const int4*>(quantized.codes);
  } else {
#pragma unroll
    for (int i = 0; i < OWN; ++i) target[i] = quantized.codes[i / 4] >> i % 4 * 8;
  }
}

DEVICE int64_t vector_index() { return (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) / LANES; }
DEVICE int first_dim() { return threadIdx.x % LANES * OWN; }

}  // namespace quantization

KERNEL(quantization::THREADS) store_keys(const quantization::KeyArguments args) {
  using namespace quantization;
  pdl_wait_and_trigger();
  // Lanes past the last row read it again, since the whole warp must shuffle.
  const int64_t row = vector_index() < args.rows ? vector_index() : args.rows - 1;
  const int slot = args.slots[row];
  const int64_t first = row * args.row_stride + first_dim() * args.dim_stride;
  const Quantized key = quantize(args.k, first, args.dim_stride, args.format, args.power_of_two);
  if (row != vector_index() || slot < 0 || slot >= args.capacity) return;
  const int page = slot / args.page_keys, offset = slot % args.page_keys;
  write_codes(args.keys + page * args.key_page_stride + offset * DIM + first_dim(), key);
  if (first_dim() == 0) args.scales[page * args.scale_page_stride + offset] = key.scale;
}

// Writes contiguous FP8 queries, and FP32 weights with the queries' scales folded in.
KERNEL(quantization::THREADS) quantize_queries(const quantization::QueryArguments args) {
  using namespace quantization;
  pdl_wait_and_trigger();
  const int64_t vector = vector_index(), row = vector / HEADS, head = vector % HEADS;
  if (row >= args.rows) return;
  const int64_t first = row * args.row_stride + head * args.head_stride + first_dim() * args.dim_stride;
  const float weight =
      read(args.weights, row * args.weight_row_stride + head * args.weight_head_stride, args.weight_format);
  Quantized query = {{}, 1.0f};
  if (args.format != FP8) {
    query = quantize(args.q, first, args.dim_stride, args.format, args.power_of_two);
  } else if (args.dim_stride == 1 && is_aligned(args.q + first)) {
    *reinterpret_cast<int4*>(query.codes) = *reinterpret_cast<const int4*>(args.q + first);
  } else {
#pragma unroll
    for (int i = 0; i < OWN; ++i) query.codes[i / 4] |= uint32_t(args.q[first + i * args.dim_stride]) << i % 4 * 8;
  }
  write_codes(args.q_out + vector * DIM + first_dim(), query);
  if (first_dim() == 0) args.weights_out[vector] = weight * query.scale;
}
