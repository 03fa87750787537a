// out = x [tokens, INPUTS] @ weight [outputs, INPUTS].T + bias, for a weight of so few rows that the other kernels
// would leave it to a handful of blocks, such as that of Gated DeltaNet's gates.
//
// Latency bounds it. A block takes 8 weight rows against 8 tokens, and its warps split the inputs. Each holds its
// weights in registers before the predecessor ends.

#include "hopper.cuh"

constexpr int TILE = 8;
constexpr int CHUNKS = (INPUTS + 32 * WARPS - 1) / (32 * WARPS);  // of 32 inputs, for each warp

// A sum over inputs may take them in any order, so a lane takes 8 adjacent ones of its row in each chunk.
__device__ inline void load_row(uint4 (&chunks)[CHUNKS], const Element* matrix, int row, int rows) {
#pragma unroll
  for (int i = 0; i < CHUNKS; ++i) {
    const int column = (i * WARPS + threadIdx.x / 32) * 32 + threadIdx.x % 4 * 8;
    uint4& to = chunks[i] = {};
    if (row >= rows || column >= INPUTS) continue;
    asm volatile("ld.global.cg.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w) : "l"(matrix + row * INPUTS + column) : "memory");
  }
}

// The instruction has room for 16 tokens, of which the last 8 are zeros.
__device__ inline void multiply(float (&sums)[4], unsigned x0, unsigned x1, unsigned w0, unsigned w1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32"
      " {%0,%1,%2,%3}, {%4,%6,%5,%6}, {%7,%8}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(x0), "r"(x1), "r"(0), "r"(w0), "r"(w1));
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    narrow_linear(const Element* x, const Element* weight, const Element* bias, Element* out, int tokens, int outputs) {
  __shared__ float2 partial[WARPS][32];
  const int panels = (outputs + TILE - 1) / TILE;
  const int first_token = blockIdx.x / panels * TILE;
  const int first_output = blockIdx.x % panels * TILE;
  const int lane = threadIdx.x % 32;

  release_successor();
  uint4 weights[CHUNKS], inputs[CHUNKS];
  load_row(weights, weight, first_output + lane / 4, outputs);
  await_predecessor();
  load_row(inputs, x, first_token + lane / 4, tokens);
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < CHUNKS; ++i) {
    multiply(sums, inputs[i].x, inputs[i].y, weights[i].x, weights[i].y);
    multiply(sums, inputs[i].z, inputs[i].w, weights[i].z, weights[i].w);
  }
  partial[threadIdx.x / 32][lane] = {sums[0], sums[1]};
  __syncthreads();

  const int token = first_token + threadIdx.x / TILE;
  const int output = first_output + threadIdx.x % TILE;
  if (threadIdx.x >= TILE * TILE || token >= tokens || output >= outputs) return;
  float total = bias ? widen(bias[output]) : 0;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) total += ((const float*)partial[warp])[threadIdx.x];
  out[token * outputs + output] = pack(total, 0);
}
