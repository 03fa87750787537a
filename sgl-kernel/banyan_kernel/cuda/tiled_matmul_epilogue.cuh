// Writes a tile of tiled_matmul.cu, with its bias, activation, routing weight and rounding to FP8.
//
// The sums go through shared memory, 64 tokens in a round. After that, a thread has 8 adjacent columns of both halves
// for one token, however the tile was multiplied, and can write 16 bytes at a time.

#pragma once
#include "tiled_matmul_steps.cuh"

constexpr int ROUND_TOKENS = TOKENS < 64 ? TOKENS : 64;
constexpr int ROUNDS = (TOKENS + 63) / 64;
constexpr int STAGED_ROW_BYTES = 2 * HALF * sizeof(Element) + 16;  // the padding spreads rows over the banks
constexpr int LANES_PER_TOKEN = HALF / 8;
constexpr float E4M3_MAX = 448, LEAST_RANGE = 1e-12f;  // as in weights.py
static_assert(ROUND_TOKENS * STAGED_ROW_BYTES <= STAGE_BYTES);

struct alignas(8) Destination {
  int row;  // of the result
  float route_weight;
};
using Destinations = Destination[TOKENS];

// For the token of the tile that has this thread's number.
__device__ inline Destination destination_of(const Problem& problem, const Tile& tile) {
  const int token = threadIdx.x;
  if (!GROUPED || token >= tile.tokens) return {tile.split * problem.tokens + tile.first + token, 1};
  const unsigned pick = tile.pick(problem, token);
  if (!problem.is_down) return {int(pick), 1};
  return {int(pick % problem.top_k * problem.tokens + pick / problem.top_k), __ldcg(problem.route_weights + pick)};
}

__device__ inline void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(CONSUMERS) : "memory"); }

// The token of the tile in a row of the staging area.
__device__ inline int staged_token(int round, int row) {
  return TRANSPOSED ? round * 64 + row : row / 8 * 16 + round * 8 + row % 8;
}

__device__ inline void stage_sums(const Sums& sums, int round, Address staging) {
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int wave = 0; wave < WAVES; ++wave) {
    if (TRANSPOSED) {  // 16 columns of 8 tokens at a time
      const int column = warp / 4 * HALF + wave * 64 + warp % 4 * 16 + lane / 8 % 2 * 8;
#pragma unroll
      for (int row = 0; row < ROUND_TOKENS && round * 64 + row < TOKENS; row += 8) {
        const float* const four = sums[wave] + (round * 64 + row) / 2;
        const Address to = staging + (row + lane % 8) * STAGED_ROW_BYTES + column * sizeof(Element);
        asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                     ::"r"(to), "r"(pack(four[0], four[1])), "r"(pack(four[2], four[3])) : "memory");
      }
    } else {  // 32 columns of 8 tokens at a time
#pragma unroll
      for (int column = 0; column < WGMMA_COLUMNS; column += 32) {
        const float* const own = sums[wave] + column / 2 + round * 2;
        const int own_column = wave * HALF + column + lane / 8 * 8;
        const Address to = staging + (warp * 8 + lane % 8) * STAGED_ROW_BYTES + own_column * sizeof(Element);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(to), "r"(pack(own[0], own[1])), "r"(pack(own[4], own[5])), "r"(pack(own[8], own[9])),
                       "r"(pack(own[12], own[13])) : "memory");
      }
    }
  }
}

struct Columns {
  float values[8];

  Columns() = default;
  __device__ explicit Columns(uint4 packed) {
    const unsigned pairs[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = widen(pairs[i / 2] >> i % 2 * 16);
  }
  __device__ uint4 packed(float factor) const {
    const auto pair = [&](int i) { return pack(values[i] * factor, values[i + 1] * factor); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
  __device__ uint2 rounded_to_fp8(float factor) const {
    unsigned words[2] = {};
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      Element codes;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
          : "=h"(codes) : "f"(values[i + 1] * factor), "f"(values[i] * factor));
      words[i / 4] |= unsigned(codes) << i % 4 * 8;
    }
    return {words[0], words[1]};
  }
  // What `codes` lack of the values times `factor`.
  __device__ Columns remainders(uint2 codes, float factor) const {
    Columns lost;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const Element two_codes = (i < 4 ? codes.x : codes.y) >> i % 4 * 8;
      float first, second;
      asm("{.reg .b32 pair; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 pair, %2; mov.b32 {low, high}, pair;"
          "cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}" : "=f"(first), "=f"(second) : "h"(two_codes));
      lost.values[i] = values[i] * factor - first;
      lost.values[i + 1] = values[i + 1] * factor - second;
    }
    return lost;
  }
};

__device__ inline uint4 load_staged(Address from) {
  uint4 packed;
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(packed.x), "=r"(packed.y), "=r"(packed.z), "=r"(packed.w) : "r"(from) : "memory");
  return packed;
}

// Leaves the result in `gates`.
__device__ inline void apply_gate(const Problem& problem, float (&gates)[8], const float (&ups)[8]) {
  if (problem.activation == SILU) {
#pragma unroll
    for (int i = 0; i < 8; ++i) gates[i] = activate(gates[i], true) * ups[i];
  } else if (problem.activation == GELU_TANH) {
#pragma unroll
    for (int i = 0; i < 8; ++i) gates[i] = activate(gates[i], false) * ups[i];
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float gate = fminf(gates[i], problem.limit);
      const float up = fminf(fmaxf(ups[i], -problem.limit), problem.limit);
      gates[i] = __fdividef(gate, 1 + __expf(-problem.sharpness * gate)) * (up + 1);
    }
  }
}

// A half is one block of the next matmul's scales. Every lane of the warp takes part.
__device__ inline void write_fp8(const Problem& problem, const Columns& result, int row, int column, bool is_real) {
  float largest = LEAST_RANGE;
#pragma unroll
  for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(result.values[i]));
#pragma unroll
  for (int distance = 1; distance < LANES_PER_TOKEN; distance *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
  if (!is_real) return;
  const size_t offset = (size_t)row * problem.width() + column;
  const float factor = __fdividef(E4M3_MAX, largest);
  const uint2 codes = result.rounded_to_fp8(factor);
  *(uint2*)((char*)problem.out + offset) = codes;
  if (REMAINDERS) *(uint2*)(problem.out_remainders + offset) = result.remainders(codes, factor).rounded_to_fp8(1);
  if (column % SCALE_BLOCK) return;
  problem.out_scales[column / SCALE_BLOCK * problem.out_rows + row] = largest * (1 / E4M3_MAX);
}

// An atomic addition saves waiting for a load. Each element gets only one, so the result is the same on every run.
__device__ inline void write_columns(const Problem& problem, Element* to, uint4 packed) {
  if (GROUPED || !problem.adds_to_out) {
    *(uint4*)to = packed;
    return;
  }
  asm volatile("red.global.add.noftz.v4." ELEMENT "x2 [%0], {%1, %2, %3, %4};"
               ::"l"(to), "r"(packed.x), "r"(packed.y), "r"(packed.z), "r"(packed.w) : "memory");
}

__device__ inline void write_round(const Problem& problem, const Tile& tile, int round, const uint4 (&biases)[2],
                                   const Destinations& destinations, Address staging) {
  const int width = problem.width();
  const int own_column = threadIdx.x % LANES_PER_TOKEN * 8;
  const int column = tile.column + own_column;
#pragma unroll 1
  for (int row = threadIdx.x / LANES_PER_TOKEN; row < ROUND_TOKENS; row += CONSUMERS / LANES_PER_TOKEN) {
    const int token = staged_token(round, row);
    const bool is_real = token < tile.tokens;
    const Destination destination = destinations[is_real ? token : 0];
    Columns halves[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Address from = staging + row * STAGED_ROW_BYTES + (half * HALF + own_column) * sizeof(Element);
      halves[half] = Columns(load_staged(from));
      if (!problem.bias) continue;
      const Columns bias(biases[half]);
#pragma unroll
      for (int i = 0; i < 8; ++i) halves[half].values[i] += bias.values[i];
    }
    if (problem.activation) apply_gate(problem, halves[0].values, halves[1].values);
    if (FORMAT == BLOCK_FP8 && HALF == SCALE_BLOCK && problem.out_scales) {
      write_fp8(problem, halves[0], destination.row, column, is_real);
      continue;
    }
    Element* const to = (Element*)problem.out + (size_t)destination.row * width + column;
    const float factor = GROUPED ? destination.route_weight : 1;
    if (is_real && column < width) write_columns(problem, to, halves[0].packed(factor));
    if (is_real && !problem.activation && column + HALF < width)
      write_columns(problem, to + HALF, halves[1].packed(factor));
  }
}

// Every multiplying thread takes part.
__device__ inline void write_tile(const Problem& problem, const Tile& tile, Destination destination, const Sums& sums,
                                  Destinations& destinations, Address staging) {
  uint4 biases[2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = tile.weight_row(problem, half) + threadIdx.x % LANES_PER_TOKEN * 8;
    const bool has_bias = problem.bias && tile.split == 0 && row < problem.outputs;
    if (has_bias) biases[half] = *(const uint4*)(problem.bias + (size_t)tile.expert * problem.outputs + row);
  }
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    sync_consumers();
    if (round == 0 && threadIdx.x < TOKENS) destinations[threadIdx.x] = destination;
    stage_sums(sums, round, staging);
    sync_consumers();
    write_round(problem, tile, round, biases, destinations, staging);
  }
}
