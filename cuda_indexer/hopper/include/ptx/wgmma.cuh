// The tensor cores' warpgroup matrix multiply, and the load of its fragments.

#pragma once

#include "include/ptx/base.cuh"

// Lanes 8i to 8i + 7 name the 16-byte rows of word i. Each lane receives 4 bytes of row lane / 4.
DEVICE void ldmatrix_x4(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// Keeps the compiler from moving a register's uses across an instruction that writes it in the background.
template <int COUNT> DEVICE void wgmma_fence_operand(float (&products)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(products[i])::"memory");
}

// Fills new registers for products. Nothing reads the values, but if two sets began alike, ptxas could take their
// products for the same too, and drop one. So give each set in a loop its own `number`.
template <int COUNT> DEVICE void wgmma_claim(float (&products)[COUNT], int number) {
#pragma unroll
  for (float& product : products) product = number;
}

#define FOUR(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])

// Starts a warpgroup's product of 64 FP8 rows, in registers, with FP8 columns of 128 bytes, in the shared memory of
// a block that is in no cluster.
// As in CUTLASS, no proxy fence follows cp.async's barrier: it would wait for the caller's global stores.
// Column c keeps its 16-byte chunk i at i ^ (c % 8). Element 4j + 2r + e of a lane's products is that of row
// lane / 4 + 8r of the warp's 16, and column 8j + 2 * (lane % 4) + e.
template <int COUNT> DEVICE void wgmma_async(float (&d)[COUNT], const uint32_t (&rows)[4][4], const void* columns) {
  static_assert(COUNT == 32 || COUNT == 36, "64 or 72 columns");
  constexpr uint32_t SWIZZLED_128 = 1 << 30 | 64;  // the descriptor's high word
  const uint32_t start = shared_address(columns) / 16;
  wgmma_fence_operand(d);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const uint32_t (&a)[4] = rows[step];
    if constexpr (COUNT == 32)
      asm volatile(
          "{ .reg .pred add; .reg .b64 b; setp.ne.b32 add, %38, 0; mov.b64 b, {%36, %37}; "
          "wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "
          "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, "
          "%23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, b, add, 1, 1; }"
          : FOUR(d, 0), FOUR(d, 4), FOUR(d, 8), FOUR(d, 12), FOUR(d, 16), FOUR(d, 20), FOUR(d, 24), FOUR(d, 28)
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(start + 2 * step), "n"(SWIZZLED_128), "r"(step));
    else
      asm volatile(
          "{ .reg .pred add; .reg .b64 b; setp.ne.b32 add, %42, 0; mov.b64 b, {%40, %41}; "
          "wgmma.mma_async.sync.aligned.m64n72k32.f32.e4m3.e4m3 "
          "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, "
          "%23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35}, {%36, %37, %38, %39}, b, add, 1, 1; }"
          : FOUR(d, 0), FOUR(d, 4), FOUR(d, 8), FOUR(d, 12), FOUR(d, 16), FOUR(d, 20), FOUR(d, 24), FOUR(d, 28),
            FOUR(d, 32)
          : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(start + 2 * step), "n"(SWIZZLED_128), "r"(step));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

#undef FOUR

// Waits for `products`, after which LATER more were started.
template <int LATER, int COUNT> DEVICE void wgmma_wait(float (&products)[COUNT]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
  wgmma_fence_operand(products);
}
