// Warpgroup matmul instructions of several widths, on tiles in the layout of hopper.cuh.
//
// Each multiplies 64 rows of a left operand by N rows of a right one, 32 bytes deep, into N / 2 sums a thread.
// Inline assembly takes only literal text, so macros spell out the operand lists of each width.

#pragma once
#include "hopper.cuh"

#define WGMMA_SUMS_8 "%0,%1,%2,%3"
#define WGMMA_SUMS_16 WGMMA_SUMS_8 ",%4,%5,%6,%7"
#define WGMMA_SUMS_32 WGMMA_SUMS_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define WGMMA_SUMS_64 WGMMA_SUMS_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define WGMMA_SUMS_96 WGMMA_SUMS_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define WGMMA_SUMS_128 WGMMA_SUMS_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

#define WGMMA_BIND_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define WGMMA_BIND_16(d, i) WGMMA_BIND_4(d, i), WGMMA_BIND_4(d, i + 4), WGMMA_BIND_4(d, i + 8), WGMMA_BIND_4(d, i + 12)
#define WGMMA_BOUND_8(d) WGMMA_BIND_4(d, 0)
#define WGMMA_BOUND_16(d) WGMMA_BOUND_8(d), WGMMA_BIND_4(d, 4)
#define WGMMA_BOUND_32(d) WGMMA_BIND_16(d, 0)
#define WGMMA_BOUND_64(d) WGMMA_BOUND_32(d), WGMMA_BIND_16(d, 16)
#define WGMMA_BOUND_96(d) WGMMA_BOUND_64(d), WGMMA_BIND_16(d, 32)
#define WGMMA_BOUND_128(d) WGMMA_BOUND_96(d), WGMMA_BIND_16(d, 48)

// The arguments after the width are the numbers of the five operands that follow the sums.
#define WGMMA_DEFINE(n, p0, p1, p2, p3, p4)                                                                      \
  __device__ inline void wgmma_fp8(float (&sums)[n / 2], Wide left, Wide right, bool accumulate) {               \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #p2 ", 0;"                                               \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" WGMMA_SUMS_##n "}, "               \
                 "%" #p0 ", %" #p1 ", add, 1, 1; }"                                                              \
                 : WGMMA_BOUND_##n(sums)                                                                         \
                 : "l"(left), "l"(right), "r"(int(accumulate)));                                                 \
  }                                                                                                              \
  __device__ inline void wgmma_16_bit(float (&sums)[n / 2], Wide left, Wide right) {                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." ELEMENT "." ELEMENT " {" WGMMA_SUMS_##n "}, " \
                 "%" #p0 ", %" #p1 ", 1, 1, 1, 0, 0;"                                                            \
                 : WGMMA_BOUND_##n(sums)                                                                         \
                 : "l"(left), "l"(right));                                                                       \
  }                                                                                                              \
  __device__ inline void wgmma_registers(float (&sums)[n / 2], const unsigned (&left)[4], Wide right) {          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." ELEMENT "." ELEMENT " {" WGMMA_SUMS_##n "}, " \
                 "{%" #p0 ", %" #p1 ", %" #p2 ", %" #p3 "}, %" #p4 ", 1, 1, 1, 0;"                               \
                 : WGMMA_BOUND_##n(sums)                                                                         \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right));                          \
  }

WGMMA_DEFINE(8, 4, 5, 6, 7, 8)
WGMMA_DEFINE(16, 8, 9, 10, 11, 12)
WGMMA_DEFINE(32, 16, 17, 18, 19, 20)
WGMMA_DEFINE(64, 32, 33, 34, 35, 36)
WGMMA_DEFINE(96, 48, 49, 50, 51, 52)
WGMMA_DEFINE(128, 64, 65, 66, 67, 68)
