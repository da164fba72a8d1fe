// Asynchronous copies into shared memory, and the mbarriers that track them.

#pragma once

#include "include/ptx/base.cuh"

struct Mbarrier {
  uint64_t state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  DEVICE void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  DEVICE void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  DEVICE void wait(int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

DEVICE void cp_async_16(void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

DEVICE void cp_async_4(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

// For bytes that are read once, which the L2 cache then evicts before anything else.
// cp.async takes this hint too, but ptxas before 13.4 can make an illegal instruction of that.
DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// The bytes count towards `barrier`.
DEVICE void cp_async_bulk_evict_first(void* target, const void* source, int bytes, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier)), "l"(evict_first())
      : "memory");
}

// The same for a map's box of 128-byte rows, from `row` of `page` on.
// Row r lands with its 16-byte chunk i at i ^ (r % 8).
DEVICE void cp_async_box_evict_first(void* target, const TensorMap& map, int page, int row, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(target)),
      "l"(&map), "r"(0), "r"(row), "r"(page), "r"(shared_address(&barrier)), "l"(evict_first())
      : "memory");
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Shows the thread's writes to shared memory to the copy engine and the tensor cores.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }
