// out = epilogue(norm(x) @ weight.T + bias), for x [tokens <= ROWS, INPUTS] and weight [OUTPUTS, INPUTS].
// A weight has 16 BITS, or is a code as in weights.py, which is widened in registers. Each GROUP of codes in a row has
// 32 bits of `scales`: a float for FP8, and a scale and a zero for 4-bit codes.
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
constexpr int GROUPS = (ROWS + 7) / 8;                                     // of 8 tokens, one matrix product each
// A warp's stage has chunks of 16 bytes: the weights, x, the norm's weight, and the scales.
constexpr int PARTS = 16 / BITS;                                  // chunks of x that one of weights is multiplied by
constexpr int X_CHUNKS = SEGMENT / 8, CHUNKS = X_CHUNKS / PARTS;  // in a row of each
constexpr int SPAN = GROUP < SEGMENT ? GROUP : SEGMENT, SCALES = BITS == 16 ? 0 : SEGMENT / SPAN;
constexpr int X_START = 16 * CHUNKS, SCALE_START = X_START + (ROWS + NORMED) * X_CHUNKS;
constexpr int STAGE = SCALE_START + 4 * SCALES;

__device__ Element narrow(float value) { return pack(value, 0); }

#define PAIRWISE(name, operation)                                                     \
  __device__ unsigned name(unsigned a, unsigned b) {                                  \
    asm(operation "." ELEMENT "x2 %0, %0, %1;" : "+r"(a) : "r"(b));                   \
    return a;                                                                         \
  }
PAIRWISE(plus, "add")
PAIRWISE(minus, "sub")
PAIRWISE(times, "mul")

__device__ float squared(unsigned pair) { return widen(pair) * widen(pair) + widen(pair >> 16) * widen(pair >> 16); }

// A lane's chunk of one weight row. `pair` gives weights 2i and 2i + 1, and leaves FP8 unscaled.
struct Chunk {
  uint4 words;
  unsigned scale;

  __device__ unsigned pair(int i) const {
    const int at = i / PARTS, within = i % PARTS;
    unsigned word = at == 0 ? words.x : at == 1 ? words.y : at == 2 ? words.z : words.w;
    if (BITS == 4) {  // from this power of two up, the low bits of a float count ones
      constexpr unsigned RAISED = FP16 ? 0x64006400 : 0x43004300;
      asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;" : "=r"(word) : "r"(word >> 4 * within), "n"(RAISED));
      return times(minus(word, plus(__byte_perm(scale, 0, 0x3232), RAISED)), __byte_perm(scale, 0, 0x1010));
    }
    if (BITS == 8 && FP16) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(Element(word >> 16 * within)));
    if (BITS == 8 && !FP16) {  // in the low bits of a bf16's exponent, a code reads as its value times 2 ** -120
      asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(within ? 0xb3a2 : 0x9180));
      return times(word << 4 & 0x87f087f0, 0x7b807b80);
    }
    return word;
  }
};

__device__ void multiply(float (&sums)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

__device__ void copy(uint4* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address_of(to)), "l"(from) : "memory");
}

__device__ void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Odd rows swap their chunks in fours, so that a quarter warp's reads of two rows meet no bank twice.
__device__ int place(int row, int chunk) { return row * CHUNKS + (chunk ^ (row & 1) << 2); }

// The same for x. Its chunks are dealt so that those which four lanes read together are neighbours.
__device__ int x_place(int row, int weight_chunk, int part) {
  return X_START + row * X_CHUNKS + ((weight_chunk / 4 * PARTS + part) * 4 + weight_chunk % 4 ^ (row & 1) << 2);
}

__device__ int first_row(int tile) { return tile * 8 / PAIR_DISTANCE * 2 * PAIR_DISTANCE + tile * 8 % PAIR_DISTANCE; }

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    fused_linear(const Element* x, const uint4* weight, const unsigned* scales, const Element* bias, const Element* norm,
                 float eps, Element* out, int tokens, const float* cos_sin, const int* positions,
                 const int* kv_addresses, Element* keys, Element* values) {
  extern __shared__ uint4 rings[];
  __shared__ float partial[2][WARPS][ROWS][17];  // 16 outputs and the sum of squares; tiles take turns

  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int tiles = (TILES - blockIdx.x + gridDim.x - 1) / gridDim.x;
  uint4* const ring = rings + warp * STAGES * STAGE;
  const auto input_of = [&](int step) { return (step % STEPS * WARPS + warp) * SEGMENT; };
  const auto is_due = [&](int step) { return step < tiles * STEPS && input_of(step) < INPUTS; };

  const auto fetch_row = [&](int step, int row, const Element* from, int index) {
    const int chunk = index % X_CHUNKS;
    copy(ring + step % STAGES * STAGE + x_place(row, chunk / PARTS, chunk % PARTS), from + input_of(step) + chunk * 8);
  };
  const auto fetch_weights = [&](int step) {
    if (!is_due(step)) return;
    uint4* const stage = ring + step % STAGES * STAGE;
    const size_t first = first_row(blockIdx.x + step / STEPS * gridDim.x);
    const auto offset = [](int row) { return size_t(row % 8 + row / 8 * PAIR_DISTANCE); };
    constexpr int ROW_CHUNKS = INPUTS / 8 / PARTS;
    const uint4* const tile = weight + first * ROW_CHUNKS + input_of(step) / 8 / PARTS + lane % CHUNKS;
#pragma unroll
    for (int base = 0; base < 16; base += 32 / CHUNKS) {
      const int row = base + lane / CHUNKS;
      copy(stage + place(row, lane % CHUNKS), tile + offset(row) * ROW_CHUNKS);
    }
#pragma unroll
    for (int base = 0; base < 16 * SCALES; base += 32) {
      const int row = lane % 16, span = (base + lane) / 16;
      const unsigned* const from = scales + (first + offset(row)) * (INPUTS / GROUP) + (input_of(step) + span * SPAN) / GROUP;
      const Address to = address_of(stage + SCALE_START) + 4 * (base + lane);
      if (span < SCALES) asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
    }
#pragma unroll
    for (int base = 0; base < NORMED * X_CHUNKS; base += 32)
      if (base + lane < X_CHUNKS) fetch_row(step, ROWS, norm, base + lane);
  };
  const auto fetch_inputs = [&](int step) {
    if (!is_due(step)) return;
#pragma unroll
    for (int base = 0; base < ROWS * X_CHUNKS; base += 32) {
      const int token = (base + lane) / X_CHUNKS;
      if (token < tokens) fetch_row(step, token, x + token * INPUTS, base + lane);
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

  float squares[GROUPS] = {}, scale = 1;  // the first tile sees all of x, and so finds the norm's scale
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

    float sums[GROUPS][4] = {};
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
          const auto load = [&](int row) {
            const auto* const spans = (const unsigned*)(stage + SCALE_START);
            return Chunk{stage[place(row, chunk)], SCALES ? spans[chunk * 8 * PARTS / SPAN * 16 + row] : 0};
          };
          const Chunk upper = load(lane / 4), lower = load(lane / 4 + 8);
#pragma unroll
          for (int group = 0; group < GROUPS; ++group) {
            const int row = group * 8 + lane / 4;
            float unscaled[4] = {};
            auto& to = BITS == 8 ? unscaled : sums[group];
#pragma unroll
            for (int part = 0, i = 0; part < PARTS; ++part, i += 4) {
              uint4 in = row < tokens ? stage[x_place(row, chunk, part)] : uint4{};
              if (NORMED) {
                const uint4 by = stage[x_place(ROWS, chunk, part)];
                in = {times(in.x, by.x), times(in.y, by.y), times(in.z, by.z), times(in.w, by.w)};
              }
              multiply(to, upper.pair(i), lower.pair(i), upper.pair(i + 1), lower.pair(i + 1), in.x, in.y);
              multiply(to, upper.pair(i + 2), lower.pair(i + 2), upper.pair(i + 3), lower.pair(i + 3), in.z, in.w);
            }
#pragma unroll
            for (int i = 0; i < (BITS == 8 ? 4 : 0); ++i)
              sums[group][i] += unscaled[i] * __uint_as_float(i < 2 ? upper.scale : lower.scale);
          }
        }
        if (NORMED && turn == 0) {
#pragma unroll
          for (int i = 0; i < GROUPS * X_CHUNKS / 4; ++i) {
            const int group = i % GROUPS, row = group * 8 + lane / 4, chunk = i / GROUPS * 4 + lane % 4;
            const uint4 in = row < tokens ? stage[X_START + row * X_CHUNKS + (chunk ^ (row & 1) << 2)] : uint4{};
            squares[group] += squared(in.x) + squared(in.y) + squared(in.z) + squared(in.w);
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
      if (NORMED && turn == 0) {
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
      a += theirs[pair], b += theirs[pair + 8], square += NORMED && turn == 0 ? theirs[16] : 0;
    }
    if (NORMED && turn == 0) scale = rsqrtf(square / INPUTS + eps);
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
