// How a warpgroup of tiled_matmul.cu multiplies one stage, in each weight format.
//
// A warpgroup's share of a tile is WAVES instructions wide. If the tile is TRANSPOSED, the share is one half of the
// weights, 64 rows a wave, against all the tokens. Otherwise it is 64 of the tokens, against one half in each wave.

#pragma once
#include "tiled_matmul_loads.cuh"
#include "wgmma.cuh"

static_assert(TRANSPOSED || (TOKENS == 128 && HALF == 128 && FORMAT != MXFP4));

constexpr int WAVES = TRANSPOSED ? HALF / 64 : 2;
constexpr int WGMMA_COLUMNS = TRANSPOSED ? TOKENS : HALF;
constexpr int WAVE_SUMS = WGMMA_COLUMNS / 2;
using Sums = float[WAVES][WAVE_SUMS];

// What the formats have in common.
struct Share {
  const int group = warp_index() / 4;
  const bool is_idle;

  __device__ Share(const Tile& tile) : is_idle(!TRANSPOSED && tile.tokens <= 64 * group) {}

  // `x_line` is 0, or 1 for the remainders of x.
  __device__ Wide left(const Stage& stage, int wave, int x_line = 0) const {
    if (TRANSPOSED) return describe(stage.weights() + group * HALF_BYTES + wave * 64 * LINE_BYTES);
    return describe(stage.x() + x_line * X_TILE_BYTES + group * 64 * LINE_BYTES);
  }
  __device__ Wide right(const Stage& stage, int wave, int x_line = 0) const {
    return describe(TRANSPOSED ? stage.x() + x_line * X_TILE_BYTES : stage.weights() + wave * HALF_BYTES);
  }
  __device__ void prepare(int step) {}
  __device__ void finish(Sums& sums) const {}
};

struct PlainMultiplier : Share {
  __device__ PlainMultiplier(const Problem& problem, const Tile& tile) : Share(tile) {}

  __device__ void add(Sums& sums, const Stage& stage) const {
    if (is_idle) return;
#pragma unroll
    for (int wave = 0; wave < WAVES; ++wave) pin(sums[wave]);
    begin_products();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
#pragma unroll
      for (int wave = 0; wave < WAVES; ++wave)
        wgmma_16_bit(sums[wave], left(stage, wave) + 2 * k, right(stage, wave) + 2 * k);
    }
    end_batch();
    finish_products<0>();
#pragma unroll
    for (int wave = 0; wave < WAVES; ++wave) pin(sums[wave]);
  }
};

// A step is one block of scales. Its sums start from zero, and join the total in float32, scaled. While one warpgroup
// does that, the other has the tensor cores. Remainders share their codes' scales, and so their sums. They go first,
// because the tensor cores cut off what is small beside the sum so far.
struct BlockFp8Multiplier : Share {
  __device__ BlockFp8Multiplier(const Problem& problem, const Tile& tile) : Share(tile) {}

  __device__ void add(Sums& sums, const Stage& stage) const {
    if (is_idle) return;
    const StageScales& scales = stage.scales();
#pragma unroll
    for (int wave = 0; wave < WAVES; ++wave) {
      float block[WAVE_SUMS];
      begin_products();
#pragma unroll
      for (int i = 0; i < 4 * X_LINES; ++i) {
        const int x_line = X_LINES - 1 - i / 4;
        const int k = i % 4;
        wgmma_fp8(block, left(stage, wave, x_line) + 2 * k, right(stage, wave, x_line) + 2 * k, i > 0);
      }
      end_batch();
      float factors[TRANSPOSED ? WAVE_SUMS / 2 : 2];
      load_factors(factors, scales, wave);
      finish_products<0>();
      pin(block);
#pragma unroll
      for (int i = 0; i < WAVE_SUMS; ++i)
        sums[wave][i] += block[i] * factors[TRANSPOSED ? i / 4 * 2 + i % 2 : i / 2 % 2];
      pin(sums[wave]);
    }
  }

  // The weights' scale, times that of each token that this thread has sums of.
  template <int COUNT>
  __device__ void load_factors(float (&factors)[COUNT], const StageScales& scales, int wave) const {
    const float weight_scale = scales.weights[TRANSPOSED ? group : wave];
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int token = TRANSPOSED ? i / 2 * 8 + lane % 4 * 2 + i % 2 : threadIdx.x / 32 * 16 + i * 8 + lane / 4;
      factors[i] = weight_scale * scales.tokens[token];
    }
    pin(factors);
  }
};

// Codes are widened to bf16 in registers, from where the tensor cores take them. Of each 128 inputs, lane c of a quad
// takes the 32 that share exponent c. `interleave` in reference/matmul.py orders the inputs of x to match.
class Mxfp4Multiplier : public Share {
  using Codes = unsigned[2][4];      // a thread's share of a span, in each of its two rows
  using Fragments = unsigned[4][4];  // its left operands for a line of x, which takes four instructions

 public:
  __device__ Mxfp4Multiplier(const Problem& problem, const Tile& tile) : Share(tile), blocks(problem.inputs / 32) {
    exponents = (const unsigned char*)scales_of(problem, tile.expert, problem.outputs * blocks);
#pragma unroll
    for (int i = 0; i < 2 * WAVES; ++i) {
      const int row = tile.weight_row(problem, group) + own_row(i / 2, i % 2);
      row_offsets[i] = min(row, problem.outputs - 1) * blocks;
    }
    load_exponents(tile.first_step);
  }

  // Exponents are loaded a step ahead.
  __device__ void prepare(int step) {
#pragma unroll
    for (int i = 0; i < 4 * WAVES; ++i)
      factors[i / 2][i % 2] = min(coming[i / 2][i % 2], MAX_EXPONENT) * 0x00800080 + FACTOR_OF_EXPONENT_0;
    load_exponents(step + 1);
  }

  __device__ void add(Sums& sums, const Stage& stage) const {
    Fragments widened[2];  // one batch is widened while the tensor cores read the other
    Codes codes;
#pragma unroll
    for (int batch = 0; batch < 4 * WAVES; ++batch) {
      const int span = batch / 2 / WAVES;  // of 128 inputs
      const int wave = batch / 2 % WAVES;
      const int line = batch % 2;  // of x, within the span
      if (line == 0) load_codes(codes, stage, wave, span);
      if (batch >= 2) finish_products<1>();
      widen_line(widened[line], codes, wave, span, line);
      begin_products();
      const Wide x = describe(stage.x() + (2 * span + line) * X_TILE_BYTES);
#pragma unroll
      for (int k = 0; k < 4; ++k) wgmma_registers(sums[wave], widened[line][k], x + 2 * k);
      end_batch();
    }
    finish_products<0>();
#pragma unroll
    for (int wave = 0; wave < WAVES; ++wave) pin(sums[wave]);
  }

  __device__ void finish(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < WAVES * WAVE_SUMS; ++i) sums[i / WAVE_SUMS][i % WAVE_SUMS] *= float(1ull << HEADROOM);
  }

 private:
  // In the low bits of a bf16's exponent, a code reads as its value / 2 ** 126. The factor that undoes this would
  // overflow for weights above 12, so weights are made 2 ** HEADROOM too small, and the sums are corrected.
  static constexpr int HEADROOM = 32;
  static constexpr unsigned MAX_EXPONENT = 128 + HEADROOM;
  static constexpr unsigned FACTOR_OF_EXPONENT_0 = (126 - HEADROOM) * 0x00800080;

  const int blocks;
  const unsigned char* exponents;
  int row_offsets[2 * WAVES];
  unsigned coming[2 * WAVES][2];   // for each of the thread's rows, and each span
  unsigned factors[2 * WAVES][2];  // pairs of bf16

  static __device__ int own_row(int wave, int lower) {
    return wave * 64 + threadIdx.x / 32 % 4 * 16 + lower * 8 + threadIdx.x % 32 / 4;
  }

  __device__ void load_exponents(int step) {
#pragma unroll
    for (int i = 0; i < 4 * WAVES; ++i) {
      const int block = min(step * 8 + i % 2 * 4 + threadIdx.x % 4, blocks - 1);
      // A read-only load would be moved down to its use.
      asm volatile("ld.global.u8 %0, [%1];"
                   : "=r"(coming[i / 2][i % 2]) : "l"(exponents + row_offsets[i / 2] + block) : "memory");
    }
  }

  // Codes j and j + 4 of a word. One multiplication puts a copy of each where its sign and its magnitude belong.
  static __device__ unsigned widen_pair(unsigned word, int j, unsigned factor) {
    const unsigned codes = word >> j / 2 * 8 & (j % 2 ? 0x00f000f0 : 0x000f000f);
    unsigned pair = codes * (j % 2 ? 0x104 : 0x1040) & 0x81c081c0;
    asm("mul.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factor));
    return pair;
  }

  __device__ void load_codes(Codes& codes, const Stage& stage, int wave, int span) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = own_row(wave, lower);
      const int chunk = span * 4 + threadIdx.x % 4;
      const Address from = stage.weights() + group * HALF_BYTES + row * LINE_BYTES + (chunk ^ row % 8) * 16;
      unsigned (&words)[4] = codes[lower];
      asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(from) : "memory");
    }
  }

  __device__ void widen_line(Fragments& widened, const Codes& codes, int wave, int span, int line) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const unsigned factor = factors[2 * wave + lower][span];
#pragma unroll
      for (int pair = 0; pair < 8; ++pair) {
        const unsigned word = codes[lower][2 * line + pair / 4];
        widened[pair / 2][pair % 2 * 2 + lower] = widen_pair(word, pair % 4, factor);
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(widened[i / 4][i % 4]));
  }
};

#if FORMAT == 0
using Multiplier = PlainMultiplier;
#elif FORMAT == 1
using Multiplier = BlockFp8Multiplier;
#else
using Multiplier = Mxfp4Multiplier;
#endif
