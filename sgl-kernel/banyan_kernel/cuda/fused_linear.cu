// out = epilogue(norm(x) @ weight.T + bias) in bf16, for x [tokens <= ROWS, INPUTS] and weight [OUTPUTS, INPUTS].
//
// Reading the weights bounds it, so everything serves to keep that stream unbroken. A block takes tiles of 16
// weight rows. Its warps split the inputs, and each feeds its own ring of shared memory with asynchronous copies,
// so the only barrier is the one before a tile's epilogue. The rings fill with weights before the kernel waits
// for its predecessor. They take most of shared memory, since two blocks on one multiprocessor would run at half speed.
//
// A tile is 8 rows and the 8 that lie PAIR_DISTANCE after them, so that one thread ends up with both outputs
// that an epilogue combines: gate and up, or the two halves of a rotation.

#include "hopper.cuh"

enum { STORE, ADD, SILU, GELU_TANH, ROPE };

constexpr int TILES = OUTPUTS / 16;
constexpr int STEPS = (INPUTS + WARPS * SEGMENT - 1) / (WARPS * SEGMENT);  // for one tile
constexpr int CHUNKS = SEGMENT / 8;                                        // of 16 bytes, in one row of a stage
constexpr int STAGE = (16 + ROWS + NORMED) * CHUNKS;                       // weights, then x, then the norm's weight
constexpr int GROUPS = (ROWS + 7) / 8;                                     // of 8 tokens, one matrix product each

__device__ Element narrow(float value) { return pack(value, 0); }

// Adds the squares of two inputs to `squares`, and multiplies them by their norm weights.
__device__ void weigh(unsigned& pair, unsigned weights, float& squares) {
  const float low = widen(pair), high = __uint_as_float(pair & 0xffff0000);
  squares += low * low + high * high;
  asm("mul.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(weights));
}

__device__ void multiply(float (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

__device__ void copy(uint4* to, const Element* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address_of(to)), "l"(from) : "memory");
}

__device__ void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Odd rows swap their chunks in fours, so that a quarter warp's reads of two rows meet no bank twice.
__device__ int place(int row, int chunk) { return row * CHUNKS + (chunk ^ (row & 1) << 2); }

__device__ int first_row(int tile) { return tile * 8 / PAIR_DISTANCE * 2 * PAIR_DISTANCE + tile * 8 % PAIR_DISTANCE; }

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    fused_linear(const Element* x, const Element* weight, const Element* bias, const Element* norm, float eps, Element* out, int tokens,
                 const float* cos_sin, const int* positions, const int* kv_addresses, Element* keys, Element* values) {
  extern __shared__ uint4 rings[];
  __shared__ float partial[2][WARPS][ROWS][17];  // 16 outputs and the sum of squares; tiles take turns

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int tiles = (TILES - blockIdx.x + gridDim.x - 1) / gridDim.x;
  uint4* const ring = rings + warp * STAGES * STAGE;
  const auto input_of = [&](int step) { return (step % STEPS * WARPS + warp) * SEGMENT; };
  const auto is_due = [&](int step) { return step < tiles * STEPS && input_of(step) < INPUTS; };

  const auto fetch_weights = [&](int step) {
    if (!is_due(step)) return;
    uint4* const stage = ring + step % STAGES * STAGE;
    const int chunk = lane % CHUNKS, column = input_of(step) + chunk * 8;
    const Element* const tile = weight + (size_t)first_row(blockIdx.x + step / STEPS * gridDim.x) * INPUTS + column;
#pragma unroll
    for (int base = 0; base < 16; base += 32 / CHUNKS) {
      const int row = base + lane / CHUNKS;
      copy(stage + place(row, chunk), tile + (size_t)(row % 8 + row / 8 * PAIR_DISTANCE) * INPUTS);
    }
    if (NORMED && lane < CHUNKS) copy(stage + place(16 + ROWS, chunk), norm + column);
  };
  const auto fetch_inputs = [&](int step) {
    if (!is_due(step)) return;
    uint4* const stage = ring + step % STAGES * STAGE;
    const int chunk = lane % CHUNKS, column = input_of(step) + chunk * 8;
#pragma unroll
    for (int base = 0; base < ROWS; base += 32 / CHUNKS) {
      const int token = base + lane / CHUNKS;
      if (token < tokens) copy(stage + place(16 + token, chunk), x + token * INPUTS + column);
    }
  };

  release_successor();
#pragma unroll
  for (int step = 0; step < STAGES; ++step) fetch_weights(step);
  await_predecessor();
#pragma unroll
  for (int step = 0; step < STAGES; ++step) fetch_inputs(step), commit();

  // The first 8 * tokens threads finish a tile, each one pair of one token's outputs.
  const int token = threadIdx.x / 8, pair = threadIdx.x % 8;
  const bool finishes = token < tokens;
  const int position = EPILOGUE == ROPE && finishes ? __ldcg(positions + token) : 0;
  const int address = EPILOGUE == ROPE && finishes ? __ldcg(kv_addresses + token) : 0;

  for (int turn = 0, step = 0; turn < tiles; ++turn) {
    const int low = first_row(blockIdx.x + turn * gridDim.x) + pair, high = low + PAIR_DISTANCE;
    Element* to = out + token * OUTPUTS + low;
    Element old_low = 0, old_high = 0;  // loaded early, so that they are here when the tile ends
    float cos = 1, sin = 0;
    if (EPILOGUE == ADD && finishes) old_low = __ldcg(to), old_high = __ldcg(to + PAIR_DISTANCE);
    if (EPILOGUE == ROPE && finishes) {
      constexpr int HEAD_DIM = 2 * PAIR_DISTANCE, HEADS = OUTPUTS / HEAD_DIM - 2 * KV_HEADS;
      const int kv_head = low / HEAD_DIM - HEADS, element = low % HEAD_DIM;
      const size_t row = ((size_t)(address / PAGE_SIZE) * KV_HEADS + kv_head % KV_HEADS) * PAGE_SIZE + address % PAGE_SIZE;
      to = kv_head < 0 ? out + token * HEADS * HEAD_DIM + low : (kv_head < KV_HEADS ? keys : values) + row * HEAD_DIM + element;
      const float* const angle = cos_sin + (size_t)position * HEAD_DIM + element;
      if (kv_head < KV_HEADS) cos = angle[0], sin = angle[PAIR_DISTANCE];
    }

    float sums[GROUPS][4] = {}, squares[GROUPS] = {};
#pragma unroll 2
    for (int within = 0; within < STEPS; ++within, ++step) {
      asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
      __syncwarp();
      if (input_of(within) < INPUTS) {
        const uint4* const stage = ring + step % STAGES * STAGE;
        // A product sums over its inputs in any order, so a lane takes 8 adjacent ones from both operands.
#pragma unroll
        for (int base = 0; base < CHUNKS; base += 4) {
          const int chunk = base + lane % 4;
          const uint4 upper = stage[place(lane / 4, chunk)], lower = stage[place(lane / 4 + 8, chunk)];
#pragma unroll
          for (int group = 0; group < GROUPS; ++group) {
            const int row = group * 8 + lane / 4;
            uint4 in = row < tokens ? stage[place(16 + row, chunk)] : uint4{};
            if (NORMED) {
              const uint4 by = stage[place(16 + ROWS, chunk)];
              weigh(in.x, by.x, squares[group]), weigh(in.y, by.y, squares[group]);
              weigh(in.z, by.z, squares[group]), weigh(in.w, by.w, squares[group]);
            }
            multiply(sums[group], upper.x, lower.x, upper.y, lower.y, in.x, in.y);
            multiply(sums[group], upper.z, lower.z, upper.w, lower.w, in.z, in.w);
          }
        }
      }
      __syncwarp();
      fetch_weights(step + STAGES), fetch_inputs(step + STAGES), commit();
    }

    auto& mine = partial[turn % 2][warp];
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = group * 8 + lane % 4 * 2 + i % 2;
        if (row < ROWS) mine[row][lane / 4 + i / 2 * 8] = sums[group][i];
      }
      if (NORMED) {
        squares[group] += __shfl_xor_sync(~0u, squares[group], 1);
        squares[group] += __shfl_xor_sync(~0u, squares[group], 2);
        if (lane % 4 == 0 && group * 8 + lane / 4 < ROWS) mine[group * 8 + lane / 4][16] = squares[group];
      }
    }
    __syncthreads();
    if (!finishes) continue;

    float a = 0, b = 0, square = 0;
#pragma unroll
    for (int other = 0; other < WARPS; ++other) {
      const float* const theirs = partial[turn % 2][other][token];
      a += theirs[pair], b += theirs[pair + 8], square += NORMED ? theirs[16] : 0;
    }
    const float scale = NORMED ? rsqrtf(square / INPUTS + eps) : 1;
    a = a * scale + (BIASED ? widen(bias[low]) : 0) + widen(old_low);
    b = b * scale + (BIASED ? widen(bias[high]) : 0) + widen(old_high);
    if (EPILOGUE == SILU || EPILOGUE == GELU_TANH) {
      out[token * PAIR_DISTANCE + low] = narrow(activate(a, EPILOGUE == SILU) * b);
    } else {
      to[0] = narrow(EPILOGUE == ROPE ? a * cos - b * sin : a);
      to[PAIR_DISTANCE] = narrow(EPILOGUE == ROPE ? b * cos + a * sin : b);
    }
  }
}
