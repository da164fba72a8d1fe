// Every sm_90 instruction that C++ cannot name. The tests put an emulation in this file's place.

#define DEVICE __device__ __forceinline__
#define DEVICE_CALL __device__ __noinline__
#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1) void
#define KERNEL_WITHIN(registers) extern "C" __global__ __maxnreg__(registers) void

using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;

DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t memory[];
  return memory;
}

DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Kernels are launched before their predecessors end, so each calls this before it touches global memory. The next
// kernel may start only after this, so it can read at once what was written before this one began.
DEVICE void follow_previous_kernel() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

// Publishes the block's own shared memory alone, since the default barrier would wait for every global store too.
// So a load from elsewhere, if it is used at all, must be used before the barrier that lets its source change.
DEVICE void sync_cluster() {
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
          : "memory");
}

// The two halves of a cluster's barrier that publishes nothing.
DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void wait_in_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

template <class T> DEVICE const T* in_cluster_block(const T* pointer, int rank) {
  uint64_t mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(pointer), "r"(rank));
  return reinterpret_cast<const T*>(mapped);
}

template <int COUNT> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Hides where a global address came from, or the compiler works it out afresh for every use.
template <class T> DEVICE T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

DEVICE void prefetch_line(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

// Adds the value of the lane `distance` before, if there is one. The shuffle itself says so, which spares a comparison.
DEVICE int add_earlier_lane(int value, int distance) {
  asm volatile(
      "{ .reg .pred real; .reg .s32 earlier; shfl.sync.up.b32 earlier|real, %0, %1, 0, -1; "
      "@real add.s32 %0, %0, earlier; }"
      : "+r"(value)
      : "r"(distance));
  return value;
}

// Stores the first `count` of four values, and the first `to_copy` further on as well, unless that is 0. It has no
// branch, so the compiler can schedule it among the tensor cores' work.
DEVICE void store_run(float* out, float4 values, int count, bool aligned, int to_copy) {
  asm volatile(
      "{ .reg .pred whole, x, y, z, w, copy; setp.ge.s32 whole, %6, 4; setp.gt.and.s32 x, %5, 0, !whole; "
      "setp.gt.and.s32 y, %5, 1, !whole; setp.gt.and.s32 z, %5, 2, !whole; setp.gt.and.s32 w, %5, 3, !whole; "
      "setp.gt.s32 copy, %8, 0; @whole st.global.v4.f32 [%0], {%1, %2, %3, %4}; @x st.global.f32 [%0], %1; "
      "@y st.global.f32 [%0 + 4], %2; @z st.global.f32 [%0 + 8], %3; @w st.global.f32 [%0 + 12], %4; "
      "@copy st.global.f32 [%7], %1; }" ::"l"(out),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(count), "r"(aligned ? count : 0),
      "l"(out + to_copy), "r"(to_copy ? count : 0)
      : "memory");
}

// Unlike fmaxf, this keeps NaN.
DEVICE float relu(float value) {
  float result;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(result) : "f"(value));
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

struct Barrier {
  uint64_t state;

  DEVICE void expect(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  DEVICE void arrive_once_streamed(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  DEVICE void arrive_once_copied() {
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

DEVICE void copy_16_async(void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

DEVICE void copy_4_async(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

// Copies bytes that are read once, which the L2 cache then evicts before anything else. They count towards `barrier`.
// cp.async takes this hint too, but ptxas before 13.4 can make an illegal instruction of that.
DEVICE void stream_async(void* target, const void* source, int bytes, Barrier& barrier) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

// Shows the thread's writes to shared memory to the copy engine and the tensor cores.
DEVICE void publish_shared_memory() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Lanes 8i to 8i + 7 name the 16-byte rows of word i. Each lane receives 4 bytes of row lane / 4.
DEVICE void load_fragment(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// Keeps the compiler from moving a register's uses across an instruction that writes it in the background.
DEVICE void pin(float (&products)[32]) {
#pragma unroll
  for (int i = 0; i < 32; ++i) asm volatile("" : "+f"(products[i])::"memory");
}

#define FOUR(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])

// Starts a warpgroup's product of 64 FP8 rows, in registers, with 64 FP8 columns of 128 bytes, in shared memory.
// As in CUTLASS, no proxy fence follows cp.async's barrier: it would wait for the caller's global stores.
// Column c keeps its 16-byte chunk i at i ^ (c % 8). Element 4j + 2r + e of a lane's products is that of row
// lane / 4 + 8r of the warp's 16, and column 8j + 2 * (lane % 4) + e.
DEVICE void start_products(float (&d)[32], const uint32_t (&rows)[4][4], const void* columns) {
  constexpr uint64_t SWIZZLED_128 = 1ull << 62 | 64ull << 32 | 1ull << 16;
  const uint64_t descriptor = SWIZZLED_128 | (shared_address(columns) & 0x3FFFF) >> 4;
  pin(d);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < 4; ++step)
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %37, 0; wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, "
        "%23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, add, 1, 1; }"
        : FOUR(d, 0), FOUR(d, 4), FOUR(d, 8), FOUR(d, 12), FOUR(d, 16), FOUR(d, 20), FOUR(d, 24), FOUR(d, 28)
        : "r"(rows[step][0]), "r"(rows[step][1]), "r"(rows[step][2]), "r"(rows[step][3]), "l"(descriptor + 2 * step),
          "r"(step));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for `products`, after which LATER more were started.
template <int LATER> DEVICE void finish_products(float (&products)[32]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
  pin(products);
}
