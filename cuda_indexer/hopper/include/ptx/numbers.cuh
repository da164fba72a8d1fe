// Arithmetic and conversions.

#pragma once

#include "include/ptx/base.cuh"

// Unlike fmaxf, this keeps NaN.
DEVICE float relu(float value) {
  float result;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(result) : "f"(value));
  return result;
}

DEVICE float at_least(float floor, float value) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(value), "f"(floor));
  return result;
}

// Unlike a negation, this gives +0 for both zeros, and 0x7FFFFFFF for every NaN.
DEVICE float subtract_from_zero(float value) {
  float result;
  asm("sub.rn.f32 %0, 0f00000000, %1;" : "=f"(result) : "f"(value));
  return result;
}

// To within an ulp, without the instructions that a division spends on subnormal numbers.
DEVICE float reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

DEVICE float square_root(float value) {
  float result;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

DEVICE float half_to_float(uint16_t bits) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(bits));
  return result;
}

DEVICE uint32_t to_fp8_pair(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float2 from_fp8_pair(uint16_t pair) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return {half_to_float(halves), half_to_float(halves >> 16)};
}
