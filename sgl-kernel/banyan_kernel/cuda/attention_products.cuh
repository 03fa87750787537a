// The two warpgroup products of attention, in the widths that its tiles have.

#define FIRST16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define LAST64                                                                                                 \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,"   \
  "%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,"  \
  "%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS32(d, i) SUMS16(d, i), SUMS16(d, i + 16)
#define SUMS64(d, i) SUMS32(d, i), SUMS32(d, i + 32)
#define PRODUCT(columns) "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." OPERAND "." OPERAND

// One instruction widens FP8 to fp16, and four to bf16. So with an FP8 cache, all operands are fp16.
#if FP8_BUFFERS
#define OPERAND "f16"
#else
#define OPERAND ELEMENT
#endif
constexpr bool CONVERTS_QUERIES = FP8_CACHE && !FP16;

__device__ inline unsigned pack_operands(float low, float high) {
  unsigned pair;
  asm("cvt.rn." OPERAND "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline unsigned bf16_pair_to_fp16(unsigned pair) {
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;"
      : "=r"(pair) : "f"(__uint_as_float(pair & 0xffff0000)), "f"(__uint_as_float(pair << 16)));
  return pair;
}

// Only a descriptor's low word holds the address, which spares the compiler a carry between products.
__device__ inline Wide advanced(Wide descriptor, unsigned bytes) {
  return descriptor >> 32 << 32 | unsigned(descriptor) + bytes / 16;
}

// scores [64, KEYS] (+)= 16 columns of the queries @ the same of the keys, transposed
__device__ inline void multiply_keys(float (&scores)[SCORES], Wide queries, Wide keys, int accumulate) {
#if KEYS == 32
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %18, 0; "
               PRODUCT(32) " {" FIRST16 "}, %16, %17, add, 1, 1, 0, 0; }"
               : SUMS16(scores, 0) : "l"(queries), "l"(keys), "r"(accumulate));
#elif KEYS == 64
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %34, 0; "
               PRODUCT(64) " {" FIRST32 "}, %32, %33, add, 1, 1, 0, 0; }"
               : SUMS32(scores, 0) : "l"(queries), "l"(keys), "r"(accumulate));
#else
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %66, 0; "
               PRODUCT(128) " {" FIRST32 "," NEXT32 "}, %64, %65, add, 1, 1, 0, 0; }"
               : SUMS64(scores, 0) : "l"(queries), "l"(keys), "r"(accumulate));
#endif
}

// result [64, OWN_LINES * 64] += weights [64, 16] @ 16 values. The weights are eight scores, packed in pairs.
__device__ inline void multiply_values(float (&result)[RESULTS], const unsigned* weights, Address values) {
#define WEIGHTS "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3])
  const Wide slabs = describe(values, SLAB_BYTES);
#if VALUE_DIM == 64
  asm volatile(PRODUCT(64) " {" FIRST32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
               : SUMS32(result, 0) : WEIGHTS, "l"(slabs));
#elif VALUE_DIM == 128
  asm volatile(PRODUCT(128) " {" FIRST32 "," NEXT32 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1;"
               : SUMS64(result, 0) : WEIGHTS, "l"(slabs));
#else
  asm volatile(PRODUCT(256) " {" FIRST32 "," NEXT32 "," LAST64 "}, {%128,%129,%130,%131}, %132, 1, 1, 1, 1;"
               : SUMS64(result, 0), SUMS64(result, 64) : WEIGHTS, "l"(slabs));
#endif
}

__device__ inline void start_scores(float (&scores)[SCORES], Address queries, Address keys) {
  begin_products();
#pragma unroll
  for (int step = 0; step < HEAD_DIM / 16; ++step) {
    const int slab = step / 4;
    const int column_bytes = step % 4 * 32;
    multiply_keys(scores, advanced(describe(queries), slab * QUERY_SLAB_BYTES + column_bytes),
                  advanced(describe(keys), slab * SLAB_BYTES + column_bytes), step > 0);
  }
  end_batch();
}

__device__ inline void start_results(float (&result)[RESULTS], const unsigned (&weights)[SCORES / 2], Address values) {
  begin_products();
#pragma unroll
  for (int step = 0; step < KEYS / 16; ++step) {
    multiply_values(result, weights + 4 * step, values + step * 16 * LINE_BYTES);
  }
  end_batch();
}
