// A thread's registers, shuffles and global accesses.

#pragma once

#include "include/ptx/base.cuh"

template <int COUNT> DEVICE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Hides where a global address came from, or the compiler works it out afresh for every use.
template <class T> DEVICE T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

DEVICE void prefetch_l2(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

// Spares the L2 cache writing a line of 128 bytes back to memory. Until it is written again, it holds anything.
DEVICE void discard_line(const void* line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }

// Adds the value of the lane `distance` before, if there is one. The shuffle itself says so, which spares a comparison.
DEVICE int add_earlier_lane(int value, int distance) {
  asm volatile(
      "{ .reg .pred real; .reg .s32 earlier; shfl.sync.up.b32 earlier|real, %0, %1, 0, -1; "
      "@real add.s32 %0, %0, earlier; }"
      : "+r"(value)
      : "r"(distance));
  return value;
}

// True in one lane of the warp. Knowing that it is only one, the compiler starts bulk copies without a loop.
DEVICE bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, -1; selp.s32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

// Stores the first `count` of four values. These stores have no branch, so the compiler can schedule them among the
// tensor cores' work.
DEVICE void store_run(float* out, float4 values, int count, bool aligned) {
  asm volatile(
      "{ .reg .pred whole, x, y, z, w; setp.ge.s32 whole, %5, %6; setp.gt.and.s32 x, %5, 0, !whole; "
      "setp.gt.and.s32 y, %5, 1, !whole; setp.gt.and.s32 z, %5, 2, !whole; setp.gt.and.s32 w, %5, 3, !whole; "
      "@whole st.global.v4.f32 [%0], {%1, %2, %3, %4}; @x st.global.f32 [%0], %1; @y st.global.f32 [%0 + 4], %2; "
      "@z st.global.f32 [%0 + 8], %3; @w st.global.f32 [%0 + 12], %4; }" ::"l"(out),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(count), "r"(aligned ? 4 : 0x7FFFFFFF)
      : "memory");
}

DEVICE void store_if(bool wanted, float* out, float value) {
  asm volatile("{ .reg .pred wanted; setp.ne.s32 wanted, %2, 0; @wanted st.global.f32 [%0], %1; }" ::"l"(out),
               "f"(value), "r"(int(wanted))
               : "memory");
}

DEVICE void store_shared_if(bool wanted, int* out, int value) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.s32 wanted, %2, 0; @wanted st.shared.s32 [%0], %1; }" ::"r"(shared_address(out)),
      "r"(value), "r"(int(wanted))
      : "memory");
}

DEVICE void store_if(bool wanted, float* out, float4 values) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.s32 wanted, %5, 0; @wanted st.global.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(out),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(int(wanted))
      : "memory");
}
