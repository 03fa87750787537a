// x [tokens, inputs] @ weight [outputs, inputs].T + bias, as `splits` partial products, like split_linear. Here a weight
// is a code of 4 or 8 BITS as in weights.py, and x keeps its 16. Each GROUP of codes in a row has 32 bits of `scales`:
// a float for FP8, a scale and a zero for 4-bit integers, and four blocks' scales for NVFP4, which also has `row_scales`.
//
// Reading the weights bounds it for a few tokens, and widening them comes close to. So the copy engine does all the
// loading, and the product is transposed: codes are widened in registers, from where tensor cores take 64 weight rows
// against ROWS tokens. A warp has 8 rows of the block's first half and 8 of its second, which with GATE are gate and up.

#include "hopper.cuh"
#include "nvfp4.cuh"

enum { NONE, SILU, GELU_TANH };

constexpr int HALF = 32 * WARPGROUPS;         // weight rows; one more warp produces
constexpr int STEP = 8 * LINE_BYTES / BITS;   // inputs in a line of codes
constexpr int SPAN = (GROUP & -GROUP) < STEP ? GROUP & -GROUP : STEP;  // of inputs that surely share a scale
constexpr int SPANS = STEP / SPAN;
// Arithmetic on 16 bits takes time from the tensor cores. So where a batch of products has one scale, it is left out,
// and the sums are kept in units of the latest scale.
constexpr bool IN_UNITS = !NVFP4 && SPAN >= 16 * BATCH;
constexpr int HALF_BYTES = HALF * LINE_BYTES, X_BYTES = ROWS * LINE_BYTES;
constexpr int STAGE_BYTES = 2 * HALF_BYTES + STEP / LINE * X_BYTES;

#define PAIRWISE(name, operation)                                   \
  __device__ unsigned name(unsigned a, unsigned b) {                \
    asm(operation "." ELEMENT "x2 %0, %0, %1;" : "+r"(a) : "r"(b)); \
    return a;                                                       \
  }
PAIRWISE(plus, "add")
PAIRWISE(minus, "sub")
PAIRWISE(times, "mul")

// The two 4-bit codes in the low bits of a word's halves. From RAISED up, the low bits of a float count ones.
__device__ unsigned widen_nibbles(unsigned word, unsigned scale_and_zero) {
  constexpr unsigned RAISED = FP16 ? 0x64006400 : 0x43004300;
  asm("lop3.b32 %0, %0, 0x000f000f, %1, 0xea;" : "+r"(word) : "r"(RAISED));
  word = minus(word, plus(__byte_perm(scale_and_zero, 0, 0x3232), RAISED));
  return IN_UNITS ? word : times(word, __byte_perm(scale_and_zero, 0, 0x1010));
}

// The assembler folds these moves into the multiplication, which it does not do for a shift or a prmt.
__device__ unsigned widen_nvfp4(unsigned word, unsigned scale_bits, int eighth) {
  const int block = eighth / 2;
  Element scales[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(scales[0]), "=h"(scales[1]) : "r"(nvfp4_two_scales(scale_bits, block % 2)));
  unsigned scale_pair;
  asm("mov.b32 %0, {%1, %1};" : "=r"(scale_pair) : "h"(scales[block / 2]));
  return times(nvfp4_code_pair(word, eighth), scale_pair);
}

// FP8 codes 2i and 2i + 1 of eight, unscaled. In the low bits of a bf16's exponent, one reads as its value / 2 ** 120.
__device__ unsigned widen_bytes(unsigned low, unsigned high, int i) {
  unsigned pair;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(pair) : "r"(low), "r"(high), "r"(FP16 ? 0x10 + 0x22 * i : 0x9180 + 0x2222 * i));
  if (!FP16) return times(pair << 4 & 0x87f087f0, 0x7b807b80);
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(Element(pair)));
  return pair;
}

#define TO8 "%5,%6,%7,%8"
#define TO16 TO8 ",%9,%10,%11,%12"
#define TO32 TO16 ",%13,%14,%15,%16,%17,%18,%19,%20"
#define TO64 TO32 ",%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36"
#define TO128 TO64 ",%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68"
#define OF8 SUMS4(sums, 0)
#define OF16 OF8, SUMS4(sums, 4)
#define OF32 SUMS16(sums, 0)
#define OF64 OF32, SUMS16(sums, 16)
#define OF128 OF64, SUMS16(sums, 32), SUMS16(sums, 48)
#define PRODUCT_OF(rows)                                                                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32." ELEMENT "." ELEMENT " {" TO##rows "}, "    \
               "{%0,%1,%2,%3}, %4, 1, 1, 1, 0;" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), OF##rows)
#define PRODUCT(rows) PRODUCT_OF(rows)

// sums [64, ROWS] += a [64, 16] @ b [ROWS, 16].T
__device__ void multiply(float (&sums)[ROWS / 2], unsigned (&a)[4], Wide b) { PRODUCT(ROWS); }

extern "C" __global__ void __launch_bounds__(128 * WARPGROUPS + 32, 1)
    unpacking_linear(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, const unsigned* scales,
                     const Element* bias, Element* out, int tokens, int inputs, int width, int splits,
                     const float* row_scales) {
  extern __shared__ __align__(1024) char stages[];
  __shared__ Ring<STAGES> ring;
  if (threadIdx.x == 0) ring.init(4 * WARPGROUPS);
  __syncthreads();
  release_successor();

  const int warp = warp_index(), lane = threadIdx.x % 32, tiles = (tokens + ROWS - 1) / ROWS;
  const int first_token = blockIdx.x % tiles * ROWS, split = blockIdx.x / tiles % splits;
  const int first_row = blockIdx.x / tiles / splits * (GATE ? HALF : 2 * HALF), second_half = GATE ? width : HALF;
  const int lines = (inputs + STEP - 1) / STEP, first = lines * split / splits;
  const int steps = lines * (split + 1) / splits - first;
  const auto stage = [&](unsigned step) { return address_of(stages) + step % STAGES * STAGE_BYTES; };

  if (warp == 4 * WARPGROUPS) {
    if (lane) return;
    const auto fetch_weights = [&](int step) {
      ring.await_empty(step);
      ring.filling(step).arrive_expecting(STAGE_BYTES);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row + half * second_half;
        load_box(stage(step) + half * HALF_BYTES, weight, (first + step) * LINE, row, 0, ring.filling(step), READ_ONCE);
      }
    };
    for (int step = 0; step < min(steps, STAGES); ++step) fetch_weights(step);
    await_predecessor();
    for (int step = 0; step < steps; ++step) {
      if (step >= STAGES) fetch_weights(step);
#pragma unroll
      for (int line = 0; line < STEP / LINE; ++line) {
        const Address to = stage(step) + 2 * HALF_BYTES + line * X_BYTES;
        load_box(to, x, (first + step) * STEP + line * LINE, first_token, 0, ring.filling(step), READ_AGAIN);
      }
    }
    return;
  }

  const int column = first_row + warp * 8 + lane / 4, outputs = GATE ? 2 * width : width;
  const int rows[] = {min(column, outputs - 1), min(column + second_half, outputs - 1)};
  unsigned coming[2][SPANS];  // scales are loaded a step ahead
#if NVFP4
  static_assert(BITS == 4 && SPANS == 4);
  const uint4* const step_scales[] = {(const uint4*)scales + rows[0] * lines + first,
                                      (const uint4*)scales + rows[1] * lines + first};
  const auto load_scales = [&](int step) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      asm volatile("ld.global.L2::128B.v4.b32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(coming[half][0]), "=r"(coming[half][1]), "=r"(coming[half][2]), "=r"(coming[half][3])
                   : "l"(step_scales[half] + min(step, steps - 1)) : "memory");
  };
  // A step is too short to hide a load from memory. So the four lanes of a row ask for all its scales, 64 bytes each.
  for (int step = lane % 4 * 4; step < steps; step += 16) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(step_scales[0] + step));
    asm volatile("prefetch.global.L2 [%0];" ::"l"(step_scales[1] + step));
  }
#else
  const int groups = (inputs + GROUP - 1) / GROUP;
  const auto load_scales = [&](int step) {
#pragma unroll
    for (int i = 0; i < 2 * SPANS; ++i) {
      const int group = min(unsigned((first + step) * STEP + i / 2 * SPAN) / GROUP, groups - 1);
      asm volatile("ld.global.L2::128B.b32 %0, [%1];"  // a read-only load would be moved down to its use
                   : "=r"(coming[i % 2][i / 2]) : "l"(scales + rows[i % 2] * groups + group) : "memory");
    }
  };
#endif
  load_scales(0);
  const float biases[] = {BIASED && split == 0 ? widen(bias[rows[0]]) : 0, BIASED && split == 0 ? widen(bias[rows[1]]) : 0};
#if NVFP4
  const float row_units[] = {row_scales[rows[0]] * NVFP4_UNIT, row_scales[rows[1]] * NVFP4_UNIT};
#else
  constexpr float row_units[] = {1, 1};
#endif
  await_predecessor();

  float sums[ROWS / 2] = {}, units[] = {row_units[0], row_units[1]};
  for (int step = 0; step < steps; ++step) {
    unsigned current[2][SPANS];
#pragma unroll
    for (int i = 0; i < 2 * SPANS; ++i) current[i % 2][i / 2] = coming[i % 2][i / 2];
    load_scales(step + 1);
    ring.await_full(step);
    const auto chunk_at = [&](int half, int row, int chunk) {
      return stage(step) + half * HALF_BYTES + (warp * 8 + row) * LINE_BYTES + (chunk ^ row) * 16;
    };
#pragma unroll
    for (int batch = 0; batch < STEP / 16; batch += BATCH) {
#pragma unroll
      for (int half = 0; half < 2 * (IN_UNITS && batch * 16 % SPAN == 0); ++half) {
        const unsigned bits = current[half][batch * 16 / SPAN];
        const float scale = BITS == 8 ? __uint_as_float(bits) : widen(bits), unit = fabsf(scale) < 1e-20f ? 1e-20f : scale;
        const float ratio = __fdividef(units[half], unit);
#pragma unroll
        for (int i = 0; i < ROWS / 4; ++i) sums[i / 2 * 4 + half * 2 + i % 2] *= ratio;
        units[half] = unit;
      }
      unsigned a[BATCH][4];  // for 16 inputs each: the first eight of the two rows, then the last eight
#pragma unroll
      for (int k = 0; k < BATCH; k += 4) {
        if (BITS == 4) {
          unsigned words[4];
          asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                       : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                       : "r"(chunk_at(lane / 8 % 2, lane % 8, (batch + k) / 2 + lane / 16)) : "memory");
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            const int half = i % 2, eighth = i / 2, span = ((batch + k) * 16 + eighth * 8) / SPAN;
            const unsigned word = words[eighth / 4 * 2 + half], scale_bits = current[half][span];
            a[k + i / 4][i % 4] = NVFP4 ? widen_nvfp4(word, scale_bits, eighth) : widen_nibbles(word >> eighth % 4 * 4, scale_bits);
          }
        } else {
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            uint4 codes;
            asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];" : "=r"(codes.x), "=r"(codes.y), "=r"(codes.z), "=r"(codes.w)
                         : "r"(chunk_at(i % 2, lane / 4, batch + k + i / 2)) : "memory");
            a[k + i / 2][i % 2] = widen_bytes(codes.x, codes.y, lane % 4);
            a[k + i / 2][i % 2 + 2] = widen_bytes(codes.z, codes.w, lane % 4);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * BATCH; ++i) asm volatile("" : "+r"(a[i / 4][i % 4]));
      pin(sums);
      begin_products();
#pragma unroll
      for (int k = 0; k < BATCH; ++k)
        multiply(sums, a[k], describe(stage(step) + 2 * HALF_BYTES + (batch + k) / 4 * X_BYTES) + k % 4 * 2);
      end_batch();
      finish_products<0>();
      pin(sums);
    }
    ring.release(step);
  }

#pragma unroll
  for (int i = 0; i < ROWS / 4; ++i) {
    const int at = i / 2 * 4 + i % 2, token = first_token + column_of(at);
    if (token >= tokens || column >= width) continue;
    const float low = sums[at] * units[0] + biases[0], high = sums[at + 2] * units[1] + biases[1];
    Element* const to = out + (size_t)(split * tokens + token) * width + column;
    to[0] = pack(GATE ? activate(low, GATE == SILU) * high : low, 0);
    if (!GATE && column + HALF < width) to[HALF] = pack(high, 0);
  }
}
