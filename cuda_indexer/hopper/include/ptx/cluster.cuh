// Thread block clusters: their barrier, and distributed shared memory.

#pragma once

#include "include/ptx/async_copy.cuh"
#include "include/ptx/base.cuh"

// Publishes the block's own shared memory alone, since the default barrier would wait for every global store too.
// So a load from elsewhere, if it is used at all, must be used before the barrier that lets its source change.
DEVICE void cluster_sync() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
          : "memory");
}

// The two halves of a cluster's barrier that publishes nothing.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

template <class T> DEVICE const T* map_shared_rank(const T* pointer, int rank) {
  uint64_t mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(pointer), "r"(rank));
  return reinterpret_cast<const T*>(mapped);
}

// Lets the next barrier of the cluster, of either kind, publish the mbarriers that this thread has initialised.
DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE uint32_t cluster_address(const void* pointer, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(shared_address(pointer)), "r"(rank));
  return mapped;
}

// Writes to `target` in block `rank`, where the bytes count towards its `barrier`.
DEVICE void send_to_rank(int rank, void* target, int word, Mbarrier& barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   cluster_address(target, rank)),
               "r"(word), "r"(cluster_address(&barrier, rank))
               : "memory");
}

DEVICE void send_to_rank(int rank, void* target, int64_t word, Mbarrier& barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
                   cluster_address(target, rank)),
               "l"(word), "r"(cluster_address(&barrier, rank))
               : "memory");
}

DEVICE void send_to_rank(int rank, void* target, int4 words, Mbarrier& barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   cluster_address(target, rank)),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(cluster_address(&barrier, rank))
               : "memory");
}

// Waits for a barrier's phase. It acquires shared memory alone, which leaves the L1 cache as it is.
DEVICE void wait_for_sent(Mbarrier& barrier, int parity = 0) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [%0], %1; "
      "@!done bra again; } fence.acquire.sync_restrict::shared::cluster.cluster;" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
}
