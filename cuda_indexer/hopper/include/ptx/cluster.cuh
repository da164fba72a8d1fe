// Thread block clusters: their barrier, and distributed shared memory.

#pragma once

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
