// The ring of stages in tiled_matmul.cu, and the threads that fill it.
//
// The copy engine fetches the weights, and x too unless it has to be gathered by the routes. Threads copy the rest
// asynchronously, and a stage is full when both kinds of copy are done.

#pragma once
#include "tiled_matmul_schedule.cuh"

constexpr int COPIERS = GROUPED && TOKENS > 8 ? 128 : 32;
constexpr int X_LINES = FORMAT == MXFP4 ? 4 : 1 + REMAINDERS;  // of a token in a step
constexpr int HALF_BYTES = HALF * LINE_BYTES;
constexpr int X_TILE_BYTES = TOKENS * LINE_BYTES;
constexpr int STAGE_BYTES = 2 * HALF_BYTES + X_LINES * X_TILE_BYTES;

struct Maps {
  TensorMap weight;
  TensorMap second;  // of x, or if GROUPED, of the shared expert's weight
#if REMAINDERS
  TensorMap remainders;  // of x
#endif
};
static_assert(!REMAINDERS || (FORMAT == BLOCK_FP8 && !GROUPED));

struct alignas(8) StageScales {
  float weights[2];  // of the halves
  float tokens[FORMAT == BLOCK_FP8 ? TOKENS : 2];
};

__device__ inline void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

struct StageControls {
  Barrier filled;
  Barrier emptied;
  StageScales scales;
};

// A thread's place in the ring.
class Stage {
 public:
  static __device__ void init(StageControls (&ring)[STAGES]) {
    for (StageControls& controls : ring) {
      controls.filled.init(1 + COPIERS);
      controls.emptied.init(CONSUMERS / 32);
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  // The shuffles keep the compiler from working the addresses out anew at each step, which takes long.
  __device__ Stage(StageControls* ring, char* operands)
      : first_controls(__shfl_sync(~0u, address_of(ring), 0)),
        first_operands(__shfl_sync(~0u, address_of(operands), 0)) {}

  __device__ Address weights() const { return first_operands + index * STAGE_BYTES; }
  __device__ Address x() const { return weights() + 2 * HALF_BYTES; }
  __device__ StageScales& scales() const { return controls().scales; }
  __device__ Barrier& filled() const { return controls().filled; }

  __device__ void await_full() const { controls().filled.wait(lap); }
  __device__ void await_empty() const { controls().emptied.wait(lap ^ 1); }

  __device__ void release() const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) controls().emptied.arrive();
  }

  __device__ void advance() {
    const bool wraps = index == STAGES - 1;
    index = wraps ? 0 : index + 1;
    lap ^= wraps;
  }

 private:
  const Address first_controls;
  const Address first_operands;
  unsigned index = 0;
  unsigned lap = 0;  // its parity

  __device__ StageControls& controls() const {
    return *(StageControls*)__cvta_shared_to_generic(first_controls + index * unsigned(sizeof(StageControls)));
  }
};

__device__ inline void copy_float(float& to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address_of(&to)), "l"(from) : "memory");
}

__device__ inline void copy_chunk_or_zeros(Address to, const uint4* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

__device__ inline void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address_of(&barrier)) : "memory");
}

// An expert's scales, for a format in which they take this many bytes.
__device__ inline const char* scales_of(const Problem& problem, int expert, int bytes) {
  if (GROUPED && expert == problem.experts) return (const char*)problem.shared_scales;
  return (const char*)problem.weight_scales + (size_t)expert * bytes;
}

class WeightLoader {
 public:
  __device__ WeightLoader(const Maps& maps, const Problem& problem, const Tile& tile)
      : is_shared(GROUPED && tile.expert == problem.experts),
        map(is_shared ? maps.second : maps.weight),
        expert(is_shared ? 0 : tile.expert),
        rows{tile.weight_row(problem, 0), tile.weight_row(problem, 1)},
        policy((GROUPED ? tile.tokens < TOKENS : problem.tokens <= TOKENS) ? READ_ONCE : READ_AGAIN) {
    const unsigned copier = threadIdx.x - CONSUMERS;
    if (FORMAT == BLOCK_FP8) {
      const int blocks_down = cdiv(problem.outputs, SCALE_BLOCK);
      const int blocks_across = cdiv(problem.inputs, SCALE_BLOCK);
      const int block = min(tile.weight_row(problem, copier % 2) / SCALE_BLOCK, blocks_down - 1);
      scales = (const float*)scales_of(problem, tile.expert, 4 * blocks_down * blocks_across) + block * blocks_across;
    }
    // The multiplying threads read exponents and biases themselves. In MXFP4 they have no time to wait for memory.
    if (FORMAT == MXFP4) {
      const int row_bytes = problem.inputs / 32;
      prefetch_rows(problem, scales_of(problem, tile.expert, problem.outputs * row_bytes), row_bytes);
      if (problem.bias) prefetch_rows(problem, problem.bias + (size_t)tile.expert * problem.outputs, sizeof(Element));
    }
  }

  __device__ void fetch(const Stage& stage, int step) const {
    const unsigned copier = threadIdx.x - CONSUMERS;
    stage.await_empty();
    if (copier == 0) {
      Barrier& filled = stage.filled();
      filled.arrive_expecting(GROUPED ? 2 * HALF_BYTES : STAGE_BYTES);
      load_box(stage.weights(), map, step * LINE, rows[0], expert, filled, policy);
      load_box(stage.weights() + HALF_BYTES, map, step * LINE, rows[1], expert, filled, policy);
    }
    if (FORMAT == BLOCK_FP8 && copier < 2) copy_float(stage.scales().weights[copier], scales + step);
  }

 private:
  const bool is_shared;
  const TensorMap& map;
  const int expert;
  const int rows[2];
  const Wide policy;
  const float* scales;

  // Brings the tile's part of a table into L2. The table has `row_bytes` for each row of the weight.
  __device__ void prefetch_rows(const Problem& problem, const void* table, int row_bytes) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int end = min(rows[half] + HALF, problem.outputs) * row_bytes;
      for (int at = rows[half] * row_bytes + (threadIdx.x - CONSUMERS) * 64; at < end; at += COPIERS * 64)
        asm volatile("prefetch.global.L2 [%0];" ::"l"((const char*)table + at));
    }
  }
};

class TokenLoader {
 public:
  __device__ TokenLoader(const Maps& maps, const Problem& problem, const Tile& tile)
      : maps(maps), problem(problem), first(tile.first) {
    const unsigned copier = threadIdx.x - CONSUMERS;
#pragma unroll
    for (int i = 0; i < SCALES; ++i) scale_rows[i] = row_of(tile, i * COPIERS + copier);
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) row_starts[i] = row_of(tile, i * TOKENS_AT_ONCE + copier / 8) * row_chunks();
  }

  __device__ void fetch(const Stage& stage, int step) const {
    const unsigned copier = threadIdx.x - CONSUMERS;
    Barrier& filled = stage.filled();
    if (GROUPED) {
      gather(stage.x(), step);
    } else if (copier == 0) {
      load_box(stage.x(), maps.second, step * LINE, first, 0, filled, READ_AGAIN);
#if REMAINDERS
      load_box(stage.x() + X_TILE_BYTES, maps.remainders, step * LINE, first, 0, filled, READ_AGAIN);
#endif
    }
#pragma unroll
    for (int i = 0; i < SCALES; ++i) {
      if (FORMAT != BLOCK_FP8 || scale_rows[i] < 0) continue;
      float& to = stage.scales().tokens[i * COPIERS + copier];
      copy_float(to, problem.x_scales + step * problem.x_rows + scale_rows[i]);
    }
    arrive_after_copies(filled);
  }

 private:
  static constexpr int TOKENS_AT_ONCE = COPIERS / 8;  // eight threads copy a line
  static constexpr int CHUNKS = GROUPED ? TOKENS / TOKENS_AT_ONCE : 1;
  static constexpr int SCALES = (TOKENS + COPIERS - 1) / COPIERS;

  const Maps& maps;
  const Problem& problem;
  const int first;
  int row_starts[CHUNKS];  // in chunks of 16 bytes; negative for a token that is not real
  int scale_rows[SCALES];

  __device__ int row_chunks() const { return problem.x_row_bytes >> 4; }

  // The row of x for a token of the tile, or -1. A token that is not real keeps stale data, which only it sees.
  __device__ int row_of(const Tile& tile, int token) const {
    if (token >= tile.tokens) return -1;
    if (!GROUPED) return tile.first + token;
    const unsigned pick = tile.pick(problem, token);
    return problem.is_down ? pick : pick / problem.top_k;
  }

  __device__ void gather(Address x_tile, int step) const {
    const unsigned copier = threadIdx.x - CONSUMERS;
    const int chunk = copier % 8;
#pragma unroll
    for (int line = 0; line < X_LINES; ++line) {
      const int in_row = (step * X_LINES + line) * 8 + chunk;
      const bool exists = in_row < row_chunks();
#pragma unroll
      for (int i = 0; i < CHUNKS; ++i) {
        const int token = i * TOKENS_AT_ONCE + copier / 8;
        const Address to = x_tile + line * X_TILE_BYTES + token * LINE_BYTES + (chunk ^ token % 8) * 16;
        if (row_starts[i] >= 0) copy_chunk_or_zeros(to, problem.x + (row_starts[i] + (exists ? in_row : 0)), exists);
      }
    }
  }
};

__device__ inline void produce(const Maps& maps, const Problem& problem, const Schedule& schedule, Stage stage) {
  for (int turn = 0; turn < schedule.own_tiles; ++turn) {
    const bool is_first = turn == 0;
    const Tile tile = schedule.tile(problem, turn);
    const WeightLoader weights(maps, problem, tile);

    // Weights need neither the previous kernel nor the tile's picks, so their first steps go ahead of both.
    const int end_ahead = min(tile.end_step, tile.first_step + (is_first ? STAGES : 1));
    Stage ahead = stage;
#pragma unroll 1
    for (int step = tile.first_step; step < end_ahead; ++step, ahead.advance()) weights.fetch(ahead, step);
    const TokenLoader tokens(maps, problem, tile);
    if (is_first) await_predecessor();
#pragma unroll 1
    for (int step = tile.first_step; step < tile.end_step; ++step, stage.advance()) {
      if (step >= end_ahead) weights.fetch(stage, step);
      tokens.fetch(stage, step);
    }
  }
  await_predecessor();  // even without a tile, or the next kernel could overtake the previous one
  asm volatile("cp.async.wait_all;" ::: "memory");
}
