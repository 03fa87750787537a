// Hopper's asynchronous parts: barriers in shared memory, the tensor copy engine, and warpgroup matrix products.
//
// Every tile in shared memory is a stack of lines of 64 elements, starts at a multiple of 1,024 bytes, and has the
// 16-byte chunks of line i permuted by xor with i % 8. The copy engine writes that layout and the tensor cores read it.

#pragma once

#if FP16
#define ELEMENT "f16"
#else
#define ELEMENT "bf16"
#endif

using Element = unsigned short;
using Address = unsigned;  // in shared memory
using Wide = unsigned long long;
struct alignas(64) TensorMap { char opaque[128]; };

constexpr int LINE = 64, LINE_BYTES = 128;
constexpr Wide READ_AGAIN = 0x1000000000000000, READ_ONCE = 0x12F0000000000000;  // L2 eviction policies

__device__ inline Address address_of(const void* pointer) { return __cvta_generic_to_shared(pointer); }
__device__ inline int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }  // known to be uniform

// A kernel starts while its predecessor runs, and touches nothing that it writes before await_predecessor.
__device__ inline void release_successor() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ inline void await_predecessor() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

__device__ inline unsigned pack(float low, float high) {
  unsigned pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline float widen(Element bits) {
  float value;
  asm("cvt.f32." ELEMENT " %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline float activate(float x, bool silu) {  // otherwise GELU's tanh form
  return __fdividef(x, 1 + __expf(silu ? -x : -1.5957691216f * (x + 0.044715f * x * x * x)));
}

struct Barrier {
  Wide state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address_of(this)), "r"(arrivals) : "memory");
  }
  __device__ void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address_of(this)) : "memory"); }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address_of(this)), "r"(bytes) : "memory");
  }
  __device__ void wait(unsigned parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(address_of(this)), "r"(parity) : "memory");
  }
};

// Hands SIZE buffers round between producer warps and consumer warps. Both sides count turns from 0.
template <unsigned SIZE>
struct Ring {
  Barrier filled[SIZE], emptied[SIZE];

  __device__ void init(int consumer_warps, int producer_warps = 1) {
    for (int i = 0; i < SIZE; ++i) {
      filled[i].init(producer_warps);
      emptied[i].init(consumer_warps);
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __device__ static unsigned index(unsigned turn) { return turn % SIZE; }
  __device__ Barrier& filling(unsigned turn) { return filled[turn % SIZE]; }
  __device__ void await_empty(unsigned turn) { emptied[turn % SIZE].wait(~(turn / SIZE) & 1); }
  __device__ void await_full(unsigned turn) { filled[turn % SIZE].wait(turn / SIZE & 1); }
  __device__ void publish(unsigned turn) {  // for a buffer that the warp filled with its own stores
    if (threadIdx.x % 32 == 0) filled[turn % SIZE].arrive();
  }
  __device__ void release(unsigned turn) {
    if (threadIdx.x % 32 == 0) emptied[turn % SIZE].arrive();
  }
};

// Copies the map's box at (x, y, z). What lies outside the tensor reads as zero, and costs no traffic.
__device__ inline void load_box(Address to, const TensorMap& map, int x, int y, int z, Barrier& done, Wide policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;"
      ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(address_of(&done)), "l"(policy) : "memory");
}

// A thread that writes a tile with its own stores calls this before it tells the warps that multiply the tile.
__device__ inline void show_to_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Products run between begin_products and a finish_products that leaves at most RUNNING later batches unfinished.
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int RUNNING>
__device__ inline void finish_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory"); }

// Keeps the compiler from moving uses of these sums across this point.
template <int COUNT>
__device__ inline void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// `slab_bytes` is the distance to the next 64 columns, which only a transposed operand wider than a line needs.
__device__ inline Wide describe(Address tile, unsigned slab_bytes = 16) {
  return 1ull << 62 | 64ull << 32 | (slab_bytes >> 4 << 16 | tile >> 4);
}

#define SUMS4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS16(d, i) SUMS4(d, i), SUMS4(d, i + 4), SUMS4(d, i + 8), SUMS4(d, i + 12)
#define FIRST32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NEXT32 "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// A warp holds 16 rows of the sums. sums[i] of a lane is row lane / 4 + i / 2 % 2 * 8 and this column.
__device__ inline int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

#if FP8  // a line holds twice as many
#define LINE_PRODUCT(operands) "m64n128k32.f32.e4m3.e4m3 " operands ";"
#else
#define LINE_PRODUCT(operands) "m64n128k16.f32." ELEMENT "." ELEMENT " " operands ", 0, 0;"
#endif

// sums [64, 128] (+)= a [64 lines] @ b [128 lines].T
__device__ inline void multiply_lines(float (&sums)[64], Address a, Address b, bool accumulate) {
#pragma unroll
  for (int k = 0; k < 4; ++k)
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %66, 0; wgmma.mma_async.sync.aligned."
        LINE_PRODUCT("{" FIRST32 "," NEXT32 "}, %64, %65, add, 1, 1") " }"
        : SUMS16(sums, 0), SUMS16(sums, 16), SUMS16(sums, 32), SUMS16(sums, 48)
        : "l"(describe(a) + 2 * k), "l"(describe(b) + 2 * k), "r"(int(accumulate || k)));
}
