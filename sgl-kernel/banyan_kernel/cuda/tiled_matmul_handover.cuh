// When two blocks of tiled_matmul.cu share a tile, the first hands its sums to the second, warp to warp.
//
// A block starts with the tile that it hands over and ends with the one that it takes over, so the sums are nearly
// always waiting. It takes them from a block with a lower number, which has therefore started.

#pragma once
#include "tiled_matmul_steps.cuh"

constexpr int SUM_VECTORS = WAVES * WAVE_SUMS / 4;  // of a thread

__device__ inline float4* handed_sums(const Problem& problem, int block) {
  return problem.handed_sums + block * SUM_VECTORS * CONSUMERS + threadIdx.x;
}

__device__ inline int* handed_flag(const Problem& problem, int block) {
  return problem.handed_flags + block * CONSUMERS / 32 + threadIdx.x / 32;
}

__device__ inline void hand_over(const Problem& problem, const Sums& sums) {
  float4* const to = handed_sums(problem, blockIdx.x);
#pragma unroll
  for (int i = 0; i < SUM_VECTORS; ++i) {
    const float* const four = &sums[4 * i / WAVE_SUMS][4 * i % WAVE_SUMS];
    __stcg(to + i * CONSUMERS, {four[0], four[1], four[2], four[3]});
  }
  __syncwarp();
  if (threadIdx.x % 32 == 0)
    asm volatile("st.release.gpu.global.b32 [%0], 1;" ::"l"(handed_flag(problem, blockIdx.x)) : "memory");
}

// Lowers the flag again, for the next launch.
__device__ inline void take_over(const Problem& problem, int block, Sums& sums) {
  int* const flag = handed_flag(problem, block);
  // Without the vote, the compiler takes the warp to diverge, and slows the multiplying loop that follows.
  int raised;
  do {
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(raised) : "l"(flag) : "memory");
  } while (!__all_sync(~0u, raised));
  if (threadIdx.x % 32 == 0) *flag = 0;
  const float4* const from = handed_sums(problem, block);
#pragma unroll
  for (int i = 0; i < SUM_VECTORS; ++i) {
    const float4 loaded = __ldcg(from + i * CONSUMERS);
    float* const four = &sums[4 * i / WAVE_SUMS][4 * i % WAVE_SUMS];
    four[0] = loaded.x;
    four[1] = loaded.y;
    four[2] = loaded.z;
    four[3] = loaded.w;
  }
}
