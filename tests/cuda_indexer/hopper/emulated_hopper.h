// Stands in for the headers of include/ptx and CUDA's built-ins, so that the Hopper kernels run on a CPU.
//
// Each thread is a fibre. Warps run in a shuffled order, each until it blocks, so a missing barrier shows. Shared
// memory starts as garbage and ends at a guard page, and products and copies are made only when they are waited for.

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <random>
#include <vector>

#define DEVICE inline
#define DEVICE_DATA
#define DEVICE_CALL inline
#define __grid_constant__
#define KERNEL(threads) extern "C" void
#define KERNEL_WITHIN(registers) extern "C" void

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) int4 {
  int x, y, z, w;
};
struct alignas(64) TensorMap {
  const uint8_t* address;
  int64_t pages, page_stride, page_rows, box_rows, unused[11];
};
struct Index {
  unsigned x, y;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

struct Meeting {
  int expected = 0, arrived = 0;
  uint32_t round = 0;
};

struct Product {
  float* into;
  const uint32_t (*rows)[4];
  const uint8_t* columns;
  int width;
};

struct Copy {
  void* target;
  const void* source;
  int bytes;
};

struct Warp {
  std::deque<Copy> copies[32];
  Meeting meeting;
  uint64_t posted[2][32];
  std::deque<Product> products[32];
};

struct Block {
  Meeting meeting;
  uint8_t* memory;
  int votes;
};

struct Fibre {
  void* resume[5];
  const uint32_t* watched;
  uint32_t while_equal;
  bool started, done;
  unsigned thread, rank;
  Warp* warp;
};

constexpr size_t STACK = 64 << 10, SHARED = 256 << 10;
static std::vector<Block> blocks;
static Meeting cluster;
static Fibre* self;
static void* scheduler[5];
static void (*body)(const void*);
static const void* arguments;

[[noreturn]] __attribute__((noipa)) static void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) static void wait_while(const uint32_t* watched, uint32_t value) {
  if (*watched != value) return;
  self->watched = watched, self->while_equal = value;
  if (!__builtin_setjmp(self->resume)) jump(scheduler);
}

static void meet(Meeting& meeting) {
  if (++meeting.arrived == meeting.expected) meeting.arrived = 0, ++meeting.round;
  else wait_while(&meeting.round, meeting.round);
}

template <class T> const uint64_t* exchange(T value) {
  uint64_t* posted = self->warp->posted[self->warp->meeting.round % 2];
  posted[self->thread % 32] = 0;
  std::memcpy(&posted[self->thread % 32], &value, sizeof value);
  meet(self->warp->meeting);
  return posted;
}

template <class T> T from_lane(T value, int lane) {
  std::memcpy(&value, &exchange(value)[lane], sizeof value);
  return value;
}

static void start() {
  self->warp->copies[self->thread % 32].clear();
  body(arguments);
  self->done = true;
  jump(scheduler);
}

__attribute__((noipa)) static void run(Fibre& fibre, char* stack) {
  self = &fibre, threadIdx = {fibre.thread, 0}, blockIdx.y = fibre.rank;
  if (__builtin_setjmp(scheduler)) return;
  if (fibre.started) jump(fibre.resume);
  fibre.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, STACK};
  makecontext(&context, start, 0);
  setcontext(&context);
}

static char* reserve(size_t bytes) {
  return static_cast<char*>(
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

extern "C" {
uint32_t radix_steps;  // in the last launch: uses of what only a search by radix needs
}

static bool run_cluster(size_t shared_bytes) {
  static char *stacks = reserve(8192 * STACK), *memory = reserve(8 * SHARED);
  static std::mt19937 random;
  const unsigned threads = blockDim.x, count = threads * gridDim.y;
  blocks.assign(gridDim.y, {{int(threads)}, nullptr});
  cluster = {int(count)};
  for (unsigned rank = 0; rank < gridDim.y; ++rank) {
    char* guard = memory + (rank + 1) * SHARED - 16384;
    mprotect(guard, 16384, PROT_NONE);
    blocks[rank].memory = static_cast<uint8_t*>(std::memset(guard - shared_bytes, 0x7B, shared_bytes));
  }
  static std::vector<Warp> warps(256);
  std::vector<Fibre> fibres(count);
  std::vector<unsigned> order(count / 32);
  for (unsigned i = 0; i < count; ++i)
    fibres[i] = {{}, nullptr, 0, false, false, i % threads, i / threads, &warps[i / 32]};
  for (unsigned warp = 0; warp < count / 32; ++warp) order[warp] = warp, warps[warp].meeting = {32};
  std::vector<unsigned> finished(gridDim.y);
  for (unsigned left = count; left;) {
    bool moved = false;
    std::shuffle(order.begin(), order.end(), random);
    for (unsigned warp : order)
      for (bool again = true; again;) {
        again = false;
        for (unsigned i = 32 * warp; i < 32 * warp + 32; ++i) {
          Fibre& fibre = fibres[i];
          if (fibre.done || (fibre.watched && *fibre.watched == fibre.while_equal)) continue;
          run(fibre, stacks + i * STACK);
          moved = again = true;
          if (fibre.done && (--left, ++finished[fibre.rank] == threads))
            std::memset(blocks[fibre.rank].memory, 0x7B, shared_bytes);
        }
      }
    if (!moved) return false;
  }
  return true;
}

static std::map<const void*, std::deque<Copy>> streams;  // by their barrier

static std::deque<Copy>& copies() { return self->warp->copies[self->thread % 32]; }

static void finish_copies(std::deque<Copy>& pending = copies()) {
  for (const Copy& copy : pending) std::memcpy(copy.target, copy.source, copy.bytes);
  pending.clear();
}

static void start_copy(void* target, const void* source, int bytes) {
  if ((uintptr_t(target) | uintptr_t(source)) % bytes) __builtin_trap();
  std::memset(target, 0x7B, bytes);
  copies().push_back({target, source, bytes});
}

static float decode_fp8(int code) {
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  const float magnitude = (code & 127) == 127 ? NAN
                          : exponent          ? std::ldexp(8 + mantissa, exponent - 10)
                                              : mantissa / 512.f;
  return code & 128 ? -magnitude : magnitude;
}

static const std::vector<float> FP8 = [] {
  std::vector<float> values;
  for (int code = 0; code < 256; ++code) values.push_back(decode_fp8(code));
  return values;
}();

static uint32_t encode_fp8(float value) {
  if (value != value) return 127;
  const float magnitude = std::min(std::fabs(value), 448.f);
  int code = std::lower_bound(FP8.begin(), FP8.begin() + 127, magnitude) - FP8.begin();
  if (code) {
    const float middle = (FP8[code - 1] + FP8[code]) / 2;
    code -= magnitude < middle || (magnitude == middle && code % 2);
  }
  return code | std::signbit(value) << 7;
}

template <int WIDTH> static void multiply(std::deque<Product> (&lanes)[32]) {
  static float rows[16][128], columns[128][WIDTH];
  for (int lane = 0; lane < 32; ++lane)
    for (int word = 0; word < 16; ++word)
      for (int byte = 0; byte < 4; ++byte)
        rows[lane / 4 + word % 2 * 8][word / 2 * 16 + lane % 4 * 4 + byte] =
            FP8[lanes[lane].front().rows[word / 4][word % 4] >> 8 * byte & 255];
  for (int column = 0; column < WIDTH; ++column)
    for (int i = 0; i < 128; ++i)
      columns[i][column] = FP8[lanes[0].front().columns[128 * column + (i ^ column % 8 * 16)]];
  for (int row = 0; row < 16; ++row) {
    float sums[WIDTH] = {};
    for (int i = 0; i < 128; ++i)
      for (int column = 0; column < WIDTH; ++column) sums[column] += rows[row][i] * columns[i][column];
    for (int column = 0; column < WIDTH; ++column)
      lanes[row % 8 * 4 + column / 2 % 4].front().into[column / 8 * 4 + row / 8 * 2 + column % 2] = sums[column];
  }
  for (auto& lane : lanes) lane.pop_front();
}

}  // namespace emulation

// Returns 0, or 1 after a deadlock.
extern "C" int launch(void (*kernel)(const void*), const void* arguments, int clusters, int size, int threads,
                      int shared) {
  emulation::body = kernel, emulation::arguments = arguments, emulation::radix_steps = 0;
  gridDim = {unsigned(clusters), unsigned(size)}, blockDim = {unsigned(threads), 1};
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
    if (!emulation::run_cluster(shared)) return 1;
  return 0;
}

template <class Arguments> void call(void (*kernel)(Arguments), const void* bytes) {
  Arguments aligned;
  kernel(*static_cast<const Arguments*>(std::memcpy(&aligned, bytes, sizeof aligned)));
}

template <class A, class B> auto min(A a, B b) { return std::min<std::common_type_t<A, B>>(a, b); }
template <class A, class B> auto max(A a, B b) { return std::max<std::common_type_t<A, B>>(a, b); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int value) { return __builtin_bit_cast(float, value); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline int __clz(uint32_t bits) { return bits ? __builtin_clz(bits) : 32; }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, int shift) {
  return (uint64_t(high) << 32 | low) >> shift % 32;
}
inline uint32_t __funnelshift_lc(uint32_t low, uint32_t high, int shift) {
  return (uint64_t(high) << 32 | low) << std::min(shift, 32) >> 32;
}
inline float __saturatef(float value) { return value > 0 ? std::min(value, 1.f) : 0; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline int atomicAdd(int* counter, int more) { return (*counter += more) - more; }
inline void atomicMin(uint32_t* least, uint32_t value) { *least = std::min(*least, value), ++emulation::radix_steps; }
inline void atomicMax(int* most, int value) { *most = std::max(*most, value); }
inline void __threadfence() {}
inline void atomicOr(uint32_t* word, uint32_t bits) { *word |= bits; }

inline void __syncwarp() { emulation::exchange(0); }
inline void __syncthreads() { emulation::meet(emulation::blocks[blockIdx.y].meeting); }
inline int __syncthreads_count(bool vote) {
  int& votes = emulation::blocks[blockIdx.y].votes;
  votes = 0;
  __syncthreads();
  votes += vote;
  __syncthreads();
  const int count = votes;
  __syncthreads();
  return count;
}
template <class T> T __shfl_sync(uint32_t, T value, int lane) { return emulation::from_lane(value, lane); }
template <class T> T __shfl_xor_sync(uint32_t, T value, int mask) {
  return emulation::from_lane(value, threadIdx.x % 32 ^ mask);
}
inline int add_earlier_lane(int value, int distance) {
  const int lane = threadIdx.x % 32, earlier = emulation::from_lane(value, std::max(lane - distance, 0));
  return lane < distance ? value : value + earlier;
}
inline int __reduce_add_sync(uint32_t, int value) {
  const uint64_t* lanes = emulation::exchange(value);
  uint64_t sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += lanes[lane];
  return sum;
}
template <class T> T __reduce_max_sync(uint32_t, T value) {
  const uint64_t* lanes = emulation::exchange(value);
  for (int lane = 0; lane < 32; ++lane) value = std::max(value, T(lanes[lane]));
  return value;
}
template <class T> T __reduce_min_sync(uint32_t, T value) { return ~__reduce_max_sync(0, T(~value)); }
inline uint32_t __ballot_sync(uint32_t, bool vote) { return __reduce_add_sync(0, uint32_t(vote) << threadIdx.x % 32); }

inline uint8_t* shared_memory() { return emulation::blocks[blockIdx.y].memory; }
inline void pdl_wait() {}
inline void pdl_trigger() {}
inline void pdl_wait_and_trigger() {}
inline void cluster_arrive() {}
inline void cluster_wait() { emulation::meet(emulation::cluster); }
inline void cluster_sync() { emulation::meet(emulation::cluster); }
template <class T> const T* map_shared_rank(const T* pointer, int rank) {
  return reinterpret_cast<const T*>(emulation::blocks.at(rank).memory +
                                    (reinterpret_cast<const uint8_t*>(pointer) - shared_memory()));
}
template <int> void setmaxnreg_dec() {}
template <int> void setmaxnreg_inc() {}
template <class T> T* opaque(T* pointer) { return pointer; }
inline void prefetch_l2(const void*) {}
inline void discard_line(const void* line) {
  if (uintptr_t(line) % 128) __builtin_trap();
  std::memset(const_cast<void*>(line), 0x7B, 128);
}
inline bool elect_one() { return __syncwarp(), threadIdx.x % 32 == 0; }
inline void store_run(float* out, float4 values, int count, bool aligned) {
  if (aligned && count >= 4) *reinterpret_cast<float4*>(out) = values;
  else if (count > 0) __builtin_memcpy(out, &values, 4 * (count < 4 ? count : 4));
}
template <class T> void store_if(bool wanted, float* out, T value) {
  if (wanted) *reinterpret_cast<T*>(out) = value;
}
inline void store_shared_if(bool wanted, int* out, int value) {
  if (wanted) *out = value;
}
inline float relu(float value) { return value <= 0 ? 0 : value; }
inline float subtract_from_zero(float value) {
  ++emulation::radix_steps;
  return value == value ? 0 - value : __int_as_float(0x7FFFFFFF);
}
inline float reciprocal(float value) {  // off by up to an ulp, and with no subnormal numbers
  const auto flushed = [](float each) { return std::fpclassify(each) == FP_SUBNORMAL ? 0 * each : each; };
  const float exact = flushed(1 / flushed(value));
  const int error = uint32_t(__float_as_int(value)) % 3 - 1;
  return std::isnormal(exact) ? flushed(__int_as_float(__float_as_int(exact) + error)) : exact;
}
inline float square_root(float value) { return std::sqrt(value); }
inline float at_least(float floor, float value) { return value <= floor ? floor : value; }
inline float2 from_fp8_pair(uint16_t pair) { return {emulation::FP8[pair & 255], emulation::FP8[pair >> 8]}; }
inline float half_to_float(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
inline uint32_t to_fp8_pair(float low, float high) {
  return emulation::encode_fp8(low) | emulation::encode_fp8(high) << 8;
}

struct Mbarrier {
  uint32_t parity;
  uint8_t expected, arrived;  // 256 wraps to 0 in both
  uint16_t awaited_bytes;

  void init(int arrivals) { *this = {0, uint8_t(arrivals), 0, 0}, emulation::streams.erase(this); }
  void arrive() {
    if (++arrived == expected) arrived = 0, parity ^= 1;
  }
  void arrive_after_cp_async() { emulation::finish_copies(), arrive(); }
  void arrive_expect_tx(int bytes) { count_bytes(-bytes); }
  void count_bytes(int bytes) {  // which may come before they are expected
    if ((awaited_bytes -= bytes) == 0) arrive();
  }
  void wait(int phase) {
    emulation::wait_while(&parity, phase);
    emulation::finish_copies(emulation::streams[this]);
  }
};

inline void cp_async_16(void* target, const void* source) { emulation::start_copy(target, source, 16); }
inline void cp_async_4(void* target, const void* source) { emulation::start_copy(target, source, 4); }
inline void cp_async_wait_all() { emulation::finish_copies(); }
inline void fence_proxy_async() {}

inline void cp_async_bulk_evict_first(void* target, const void* source, int bytes, Mbarrier& barrier) {
  if ((uintptr_t(target) | uintptr_t(source) | bytes) % 16) __builtin_trap();
  std::memset(target, 0x7B, bytes);
  emulation::streams[&barrier].push_back({target, source, bytes});
  barrier.count_bytes(bytes);
}

inline void fence_mbarrier_init() {}
inline void wait_for_sent(Mbarrier& barrier, int parity = 0) { barrier.wait(parity); }
template <class T> void send_to_rank(int rank, void* target, T value, Mbarrier& barrier) {
  Mbarrier& theirs = *const_cast<Mbarrier*>(map_shared_rank(&barrier, rank));
  if (theirs.expected != 1) __builtin_trap();  // their block has not begun, or has ended
  *const_cast<T*>(map_shared_rank(static_cast<T*>(target), rank)) = value;
  theirs.count_bytes(sizeof value);
}

inline void prefetch_map(const TensorMap&) {}
inline void cp_async_box_evict_first(void* target, const TensorMap& map, int page, int row, Mbarrier& barrier) {
  uint8_t* rows = static_cast<uint8_t*>(target);
  if ((rows - shared_memory()) % 1024 || uint32_t(page) >= map.pages || row + map.box_rows > map.page_rows)
    __builtin_trap();
  const uint8_t* source = map.address + page * map.page_stride + 128 * row;
  for (int byte = 0; byte < 128 * map.box_rows; byte += 16)
    cp_async_bulk_evict_first(rows + (byte ^ byte / 128 % 8 * 16), source + byte, 16, barrier);
}

inline void ldmatrix_x4(uint32_t (&words)[4], const void* row) {
  const uint64_t* rows = emulation::exchange(row);
  const int lane = threadIdx.x % 32;
  for (int word = 0; word < 4; ++word)
    words[word] = reinterpret_cast<const uint32_t*>(rows[8 * word + lane / 4])[lane % 4];
}

template <int COUNT> void wgmma_claim(float (&)[COUNT], int) {}

template <int COUNT> void wgmma_async(float (&d)[COUNT], const uint32_t (&rows)[4][4], const void* columns) {
  const uint8_t* bytes = static_cast<const uint8_t*>(columns);
  if ((bytes - shared_memory()) % 1024) __builtin_trap();
  std::fill(d, d + COUNT, NAN);
  emulation::self->warp->products[threadIdx.x % 32].push_back({d, rows, bytes, 2 * COUNT});
}

template <int LATER, int COUNT> void wgmma_wait(float (&)[COUNT]) {
  __syncwarp();
  auto& lanes = emulation::self->warp->products;
  while (threadIdx.x % 32 == 0 && lanes[0].size() > LATER)
    (lanes[0].front().width == 64 ? emulation::multiply<64> : emulation::multiply<72>)(lanes);
  __syncwarp();
}
