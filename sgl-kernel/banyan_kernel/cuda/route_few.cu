// Routes up to eight tokens in one launch: adds the pending parts to the residual stream, norms it, multiplies by the
// router, picks the top k experts, weighs the shared one, and writes the norm as the experts' weight format wants it.
//
// Latency bounds it. The blocks form one cluster, and each takes a slice of the hidden size, for which it holds the
// router in registers before its predecessor ends. They exchange partial sums through each other's shared memory, and
// meet at one barrier. After that, each writes its slice of the norm, and one warp finishes each token's logits.

#include "hopper.cuh"

enum Format { PLAIN, BLOCK_FP8, MXFP4 };

constexpr int BLOCKS = 8;
constexpr int TOKENS = BLOCKS;  // each block finishes one
constexpr int SPAN = 128;  // inputs that half a warp takes, eight a lane
constexpr int SPANS = (HIDDEN + SPAN - 1) / SPAN;
constexpr int SLICE_SPANS = (SPANS + BLOCKS - 1) / BLOCKS;
constexpr int SLICE = SLICE_SPANS * SPAN;
constexpr int CHUNKS = SLICE / 32;  // of inputs that a quad of lanes gives to two matrix instructions
constexpr int PER_LANE = (EXPERTS + 31) / 32;
constexpr int PICKS = TOP_K + SHARED;  // of a token
constexpr int PARTS_AT_ONCE = 4;
constexpr float E4M3_MAX = 448, LEAST_RANGE = 1e-12f;  // as in weights.py
static_assert(16 * WARPS >= EXPERTS && SPANS <= 32 && PICKS <= 32);

// route_few.py has the same fields in the same order. Those that a router lacks are null.
struct Problem {
  Element* total;                // [tokens, HIDDEN]
  const Element* pending;        // [parts, tokens, HIDDEN]
  const Element* gain;           // [HIDDEN], of the norm that the experts read
  const Element* router_gain;    // [HIDDEN], of the norm that the router reads
  const Element* router;         // [EXPERTS, HIDDEN]
  const Element* bias;           // [EXPERTS]
  const float* correction_bias;  // [EXPERTS], added to the scores for the choice alone
  const Element* expert_scales;  // [EXPERTS], of the weights
  const Element* shared_gate;    // [HIDDEN]
  Element* normed;               // [tokens, HIDDEN]
  void* operand;                 // FP8 codes [tokens, HIDDEN], or for MXFP4 the interleaved norm, in whole spans
  float* operand_scales;         // [SPANS, tokens]
  int* chosen;                   // [tokens, PICKS]
  float* weights;                // [tokens, PICKS]
  int* counts;                   // [EXPERTS + SHARED], count_stride apart
  int* picks;                    // [EXPERTS + SHARED, tokens]
  int tokens;
  int parts;
  int count_stride;
  float eps;
  float scale;
};

struct alignas(16) Eight {
  Element elements[8];

  __device__ float operator[](int i) const { return widen(elements[i]); }
  static __device__ Eight of(uint4 bits) { return *(const Eight*)&bits; }
  static __device__ Eight of(const float (&v)[8]) {
    return of(uint4{pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])});
  }
  static __device__ Eight load(const Element* from, bool exists) {
    return of(exists ? __ldcg((const uint4*)from) : uint4{});
  }
};

struct Workspace {
  Eight gain[SLICE / 8];
  Eight router_gain[SLICE / 8];
  Eight shared_gate[SLICE / 8];
  Eight stream[TOKENS][SLICE / 8];
  Eight router_input[TOKENS][SLICE / 8 + 4];  // before the norm's factor; padded against bank conflicts
  float squares[TOKENS][32];                  // by span, from all blocks
  float gate_sums[32];                        // the same, for the token that this block finishes
  float logits[BLOCKS][32 * PER_LANE];        // of that token, by the block that they come from
};

__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Writes to this place in another block's shared memory.
__device__ inline void send(int block, float& place, float value) {
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; st.shared::cluster.f32 [remote], %2; }"
               ::"r"(address_of(&place)), "r"(block), "f"(value) : "memory");
}

// Over aligned groups of LANES lanes.
template <int LANES, typename Combine>
__device__ inline float reduce(float value, Combine combine) {
  const unsigned group = LANES == 32 ? ~0u : 0xffffu << (threadIdx.x & 16);
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2)
    value = combine(value, __shfl_xor_sync(group, value, distance));
  return value;
}
template <int LANES>
__device__ inline float sum(float value) { return reduce<LANES>(value, [](float a, float b) { return a + b; }); }
template <int LANES>
__device__ inline float largest(float value) {
  return reduce<LANES>(value, [](float a, float b) { return fmaxf(a, b); });
}

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// Calls visit(token, span, index in the slice, column) for each span of the block's slice, with half a warp.
template <typename Visit>
__device__ inline void for_each_span(int tokens, Visit visit) {
#pragma unroll 1
  for (int item = threadIdx.x / 16; item < tokens * SLICE_SPANS; item += 2 * WARPS) {
    const int span = blockIdx.x * SLICE_SPANS + item % SLICE_SPANS;
    const int index = item % SLICE_SPANS * 16 + threadIdx.x % 16;
    visit(item / SLICE_SPANS, span, index, blockIdx.x * SLICE + index * 8);
  }
}

__device__ inline Eight add_pending(const Problem& problem, int token, int column) {
  const bool exists = column < HIDDEN;
  const Eight total = Eight::load(problem.total + token * HIDDEN + column, exists);
  float sums[8] = {};
#pragma unroll 1
  for (int first = 0; first < problem.parts; first += PARTS_AT_ONCE) {
    Eight parts[PARTS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < PARTS_AT_ONCE; ++i) {
      const Element* const from = problem.pending + ((first + i) * problem.tokens + token) * HIDDEN + column;
      parts[i] = Eight::load(from, exists && first + i < problem.parts);
    }
#pragma unroll
    for (int i = 0; i < 8 * PARTS_AT_ONCE; ++i) sums[i % 8] += parts[i / 8][i % 8];
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] += total[i];
  const Eight stream = Eight::of(sums);
  if (exists && problem.parts) *(Eight*)(problem.total + token * HIDDEN + column) = stream;
  return stream;
}

__device__ inline void read_stream(const Problem& problem, Workspace& work) {
  for_each_span(problem.tokens, [&](int token, int span, int index, int column) {
    const Eight stream = add_pending(problem, token, column);
    const Eight router_gain = work.router_gain[index];
    const Eight shared_gate = work.shared_gate[index];
    float weighed[8], square = 0, gate_sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      weighed[i] = stream[i] * router_gain[i];
      square += stream[i] * stream[i];
      gate_sum += weighed[i] * shared_gate[i];
    }
    work.stream[token][index] = stream;
    work.router_input[token][index] = Eight::of(weighed);
    square = sum<16>(square);
    if (SHARED) gate_sum = sum<16>(gate_sum);
    const int lane = threadIdx.x % 16;
    if (lane < BLOCKS) send(lane, work.squares[token][span], square);
    if (SHARED && lane == BLOCKS) send(token, work.gate_sums[span], gate_sum);
  });
}

// A warp's 16 experts. A sum over inputs may take them in any order, so a lane has 8 adjacent ones of each chunk.
struct RouterSlice {
  uint4 rows[CHUNKS][2];

  __device__ RouterSlice(const Problem& problem) {
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i) {
      const int column = blockIdx.x * SLICE + i / 2 * 32 + threadIdx.x % 4 * 8;
      uint4& to = rows[i / 2][i % 2] = {};
      if (expert(i % 2) >= EXPERTS || column >= HIDDEN) continue;
      asm volatile("ld.global.v4.b32 {%0,%1,%2,%3}, [%4];"  // a read-only load would be moved down to its use
                   : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
                   : "l"(problem.router + expert(i % 2) * HIDDEN + column) : "memory");
    }
  }

  static __device__ int expert(int lower) { return threadIdx.x / 32 * 16 + lower * 8 + threadIdx.x % 32 / 4; }

  static __device__ void multiply(float (&sums)[4], uint4 a, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  }

  __device__ void send_logits(int tokens, Workspace& work) const {
    const int lane = threadIdx.x % 32;
    float sums[2][4] = {};  // two chains, which overlap
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const uint4 x = *(const uint4*)&work.router_input[lane / 4][chunk * 4 + lane % 4];
      const uint4 upper = rows[chunk][0];
      const uint4 lower = rows[chunk][1];
      multiply(sums[0], {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
      multiply(sums[1], {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = lane % 4 * 2 + i % 2;
      if (token >= tokens || expert(i / 2) >= EXPERTS) continue;
      send(token, work.logits[blockIdx.x][expert(i / 2)], sums[0][i] + sums[1][i]);
    }
  }
};

// Half a warp takes part.
__device__ inline float sum_over_spans(const float (&by_span)[32]) {
  const int lane = threadIdx.x % 16;
  return sum<16>((lane < SPANS ? by_span[lane] : 0) + (lane + 16 < SPANS ? by_span[lane + 16] : 0));
}

__device__ inline float norm_factor(const Problem& problem, const Workspace& work, int token) {
  return rsqrtf(sum_over_spans(work.squares[token]) / HIDDEN + problem.eps);
}

__device__ inline void write_fp8(const Problem& problem, const float (&normed)[8], int token, int span, int column) {
  float range = LEAST_RANGE;
#pragma unroll
  for (int i = 0; i < 8; ++i) range = fmaxf(range, fabsf(normed[i]));
  const float scale = largest<16>(range) / E4M3_MAX;
  const float inverse = 1 / scale;
  alignas(8) Element codes[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(codes[i]) : "f"(normed[2 * i + 1] * inverse), "f"(normed[2 * i] * inverse));
  }
  if (column < HIDDEN) *(uint2*)((char*)problem.operand + token * HIDDEN + column) = *(const uint2*)codes;
  if (threadIdx.x % 16 == 0) problem.operand_scales[span * problem.tokens + token] = scale;
}

// In the order of `interleave` in reference/matmul.py.
__device__ inline void write_interleaved(const Problem& problem, const float (&normed)[8], int token, int span) {
  const int lane = threadIdx.x % 16;
  unsigned* const pairs = (unsigned*)problem.operand + (token * SPANS + span) * SPAN / 2 + lane % 4 * 16 + lane / 4;
#pragma unroll
  for (int j = 0; j < 4; ++j) pairs[4 * j] = pack(normed[j], normed[j + 4]);
}

__device__ inline void write_norm(const Problem& problem, const Workspace& work) {
  for_each_span(problem.tokens, [&](int token, int span, int index, int column) {
    if (span >= SPANS) return;
    const float factor = norm_factor(problem, work, token);
    const Eight stream = work.stream[token][index];
    const Eight gain = work.gain[index];
    float normed[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) normed[i] = widen(pack(widen(pack(stream[i] * factor, 0)) * gain[i], 0));
    if (column < HIDDEN) *(Eight*)(problem.normed + token * HIDDEN + column) = Eight::of(normed);
    if (FORMAT == BLOCK_FP8) write_fp8(problem, normed, token, span, column);
    if (FORMAT == MXFP4) write_interleaved(problem, normed, token, span);
  });
}

// What a lane needs of its experts, which are lane, lane + 32 and so on.
struct ExpertConstants {
  float bias[32 * PER_LANE];
  float correction_bias[32 * PER_LANE];
  float scale[32 * PER_LANE];

  __device__ void load(const Problem& problem) {
    for (int expert = threadIdx.x; expert < EXPERTS; expert += 32 * WARPS) {
      bias[expert] = problem.bias ? widen(problem.bias[expert]) : 0;
      correction_bias[expert] = problem.correction_bias ? problem.correction_bias[expert] : 0;
      scale[expert] = problem.scale * (problem.expert_scales ? widen(problem.expert_scales[expert]) : 1);
    }
  }
};

// Unsigned numbers in the order of the floats, and all above zero.
__device__ inline unsigned sort_key(float merit) {
  const unsigned bits = __float_as_uint(merit);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// Gives lane r the expert of rank r. Of equals, the lower number comes first.
__device__ inline int take_top_k(unsigned (&keys)[PER_LANE]) {
  const int lane = threadIdx.x % 32;
  int own = 0;
#pragma unroll 1
  for (int rank = 0; rank < TOP_K; ++rank) {
    unsigned key = keys[0], expert = lane;
#pragma unroll
    for (int i = 1; i < PER_LANE; ++i) {
      if (keys[i] > key) expert = i * 32 + lane;
      key = max(key, keys[i]);
    }
    const bool leads = key == __reduce_max_sync(~0u, key);
    const int best = __reduce_min_sync(~0u, leads ? expert : ~0u);
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) keys[i] = i * 32 + lane == best ? 0 : keys[i];
    if (lane == rank) own = best;
  }
  return own;
}

// Turns a token's partial logits into sort keys, and into scores, which it leaves in the first block's place.
// False if a logit is not finite, as those of padding may be.
__device__ inline bool score(const Problem& problem, const ExpertConstants& constants, float factor,
                             float (&partial)[BLOCKS][32 * PER_LANE], unsigned (&keys)[PER_LANE]) {
  const int lane = threadIdx.x % 32;
  const float infinity = __uint_as_float(0x7f800000);
  float logits[PER_LANE], scores[PER_LANE], highest = -infinity, total = 0;
  bool finite = true;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const int expert = i * 32 + lane;
    logits[i] = -infinity;
    if (expert >= EXPERTS) continue;
    float logit = 0;
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) logit += partial[block][expert];
    logit = logit * factor + constants.bias[expert];
    finite &= fabsf(logit) < infinity;
    logits[i] = fabsf(logit) < infinity ? logit : 0;
    highest = fmaxf(highest, logits[i]);
  }
  if (SOFTMAX) highest = largest<32>(highest);
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) total += scores[i] = SOFTMAX ? __expf(logits[i] - highest) : sigmoid(logits[i]);
  const bool needs_total = SOFTMAX && (!NORMALIZE || problem.correction_bias);
  const float inverse = needs_total ? 1 / sum<32>(total) : 1;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const int expert = i * 32 + lane;
    partial[0][expert] = scores[i] *= inverse;
    const float merit = problem.correction_bias ? scores[i] + constants.correction_bias[expert] : logits[i];
    keys[i] = expert < EXPERTS ? sort_key(merit) : 0;
  }
  __syncwarp();
  return __all_sync(~0u, finite);
}

// A warp takes part.
__device__ inline void choose(const Problem& problem, const ExpertConstants& constants, Workspace& work, int token) {
  const int rank = threadIdx.x % 32;
  const float factor = norm_factor(problem, work, token);
  const float gate = SHARED && problem.shared_gate ? sigmoid(sum_over_spans(work.gate_sums) * factor) : 1;
  unsigned keys[PER_LANE];
  const bool finite = score(problem, constants, factor, work.logits, keys);
  const int best = take_top_k(keys);
  float weight = rank < TOP_K ? work.logits[0][best] : 0;
  if (NORMALIZE) weight /= sum<32>(weight) + 1e-20f;
  if (rank >= PICKS) return;

  const int pick = token * PICKS + rank;
  const int expert = rank < TOP_K ? best : EXPERTS;
  problem.chosen[pick] = expert;
  problem.weights[pick] = rank < TOP_K ? weight * constants.scale[best] : gate;
  if (!problem.counts || !finite) return;
  const int place = atomicAdd(problem.counts + expert * problem.count_stride, 1);
  problem.picks[expert * problem.tokens + place] = pick;
}

// The bound of four more warps than there are leaves registers for the matmul before it, so that it can start early.
extern "C" __global__ void __launch_bounds__(32 * (WARPS + 4)) __cluster_dims__(BLOCKS, 1, 1)
    route_few(const __grid_constant__ Problem problem) {
  __shared__ Workspace work;
  __shared__ ExpertConstants constants;
  release_successor();
  const RouterSlice router(problem);
  constants.load(problem);
  if (threadIdx.x < SLICE / 8) {
    const int column = blockIdx.x * SLICE + threadIdx.x * 8;
    work.gain[threadIdx.x] = Eight::load(problem.gain + column, column < HIDDEN);
    work.router_gain[threadIdx.x] = Eight::load(problem.router_gain + column, column < HIDDEN);
    work.shared_gate[threadIdx.x] = Eight::load(problem.shared_gate + column, column < HIDDEN && problem.shared_gate);
  }
  sync_cluster();  // a block's shared memory exists only once it has started

  await_predecessor();
  if (problem.counts && blockIdx.x == BLOCKS - 1) {
    for (int list = threadIdx.x; list < EXPERTS + SHARED; list += 32 * WARPS)
      problem.counts[list * problem.count_stride] = 0;
  }
  read_stream(problem, work);
  __syncthreads();
  if (warp_index() * 16 < EXPERTS) router.send_logits(problem.tokens, work);
  sync_cluster();

  // The last warp has least of the norm to write.
  if (warp_index() == WARPS - 1 && blockIdx.x < problem.tokens) choose(problem, constants, work, blockIdx.x);
  write_norm(problem, work);
}
