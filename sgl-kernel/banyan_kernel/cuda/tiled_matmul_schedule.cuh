// The arguments of tiled_matmul.cu, and how its work is cut into numbered tiles.

#pragma once
#include "hopper.cuh"

enum Format { PLAIN, BLOCK_FP8, MXFP4 };
enum Activation { NO_ACTIVATION, SILU, GELU_TANH, CLAMPED };

constexpr int CONSUMERS = 256;  // the threads that multiply
constexpr int SCALE_BLOCK = 128;  // FP8 weights share a scale over this many rows and inputs
constexpr int STEP_INPUTS = FORMAT == PLAIN ? 64 : FORMAT == BLOCK_FP8 ? 128 : 256;

// tiled_matmul.py has the same fields in the same order.
struct Problem {
  const uint4* x;              // [x_rows, x_row_bytes]
  const float* x_scales;       // [inputs / 128, x_rows], for FP8
  const void* weight_scales;   // FP8: [experts, outputs / 128, inputs / 128]; MXFP4: [experts, outputs, inputs / 32]
  const void* shared_scales;   // those of the shared expert, whose number is `experts`
  const Element* bias;         // [experts, outputs], or null
  void* out;                   // [out_rows, width]
  float* out_scales;           // [width / 128, out_rows] if `out` is to be FP8, or null
  char* out_remainders;        // like `out`, if that is to be FP8 and x has REMAINDERS
  const int* chosen;           // [tokens * top_k]: the expert of each pick
  const float* route_weights;  // [tokens * top_k]
  const int* counts;           // of each expert's picks, count_stride apart; if null, each pick is a tile of its own
  const int* picks;            // [lists, tokens]
  float4* handed_sums;         // room for a tile from each block; if null, no two blocks share a tile
  int* handed_flags;           // one for each multiplying warp of each block, all zero between launches
  int tokens;
  int x_rows;
  int x_row_bytes;
  int out_rows;
  int inputs;
  int outputs;
  int splits;  // of the inputs, each of which gives a partial result
  int activation;
  float limit;  // of the clamped activation
  float sharpness;
  int experts;
  int lists;  // `experts`, and one more if there is a shared expert
  int count_stride;
  int top_k;
  int adds_to_out;  // rather than overwriting it
  int is_down;  // x has a row for each pick, and the result is weighted by the routes

  __device__ int width() const { return activation ? outputs / 2 : outputs; }
  __device__ int tile_width() const { return activation ? HALF : 2 * HALF; }
};

__device__ inline int cdiv(int a, int b) { return (unsigned)(a + b - 1) / (unsigned)b; }

struct Tile {
  int expert;
  int first;   // of the tokens, of the expert's list, or if there are no lists, of the picks
  int tokens;  // how many of its TOKENS are real
  int column;  // its first in the result
  int split;
  int first_step;
  int end_step;
  bool hands_over = false;  // another block takes its remaining steps
  bool takes_over = false;  // another block took its earlier steps

  __device__ int weight_row(const Problem& problem, int half) const {
    return column + half * (problem.activation ? problem.width() : HALF);
  }
  __device__ int pick(const Problem& problem, int token) const {
    return problem.counts ? __ldcg(problem.picks + expert * problem.tokens + first + token) : first;
  }
};

constexpr int LISTS_PER_LANE = GROUPED ? 17 : 1;  // 512 experts and a shared one; an odd stride has no bank conflicts
constexpr int MAX_LISTS = 32 * LISTS_PER_LANE;

struct ExpertLoads {
  int counts[MAX_LISTS];
  int ends[MAX_LISTS];  // how many tiles of tokens this expert and those before it have
};

class Schedule {
 public:
  int own_tiles;  // of this block
  int token_tiles;

  // Every thread of the block takes part.
  __device__ Schedule(const Problem& problem, ExpertLoads& loads)
      : loads(loads), panels(cdiv(problem.width(), problem.tile_width())), steps(cdiv(problem.inputs, STEP_INPUTS)) {
    if (!GROUPED) {
      token_tiles = cdiv(problem.tokens, TOKENS);
    } else if (problem.counts) {
      token_tiles = count_token_tiles(problem, loads);
    } else {
      token_tiles = problem.tokens * problem.top_k;
    }
    if (is_streamed(problem)) {
      own_tiles = cdiv(team_edge(1), steps) - team_edge(0) / steps;
    } else {
      own_tiles = cdiv(token_tiles * panels * problem.splits - blockIdx.x, gridDim.x);
    }
  }

  // Every lane of a warp takes part.
  __device__ Tile tile(const Problem& problem, int turn) const {
    if (is_streamed(problem)) return streamed_tile(problem, turn);
    const int number = turn * gridDim.x + blockIdx.x;
    if (!GROUPED) return dense_tile(problem, number);
    return problem.counts ? listed_tile(problem, number) : pick_tile(problem, number);
  }

 private:
  static constexpr int BAND = 16;  // tiles of tokens that pass all the weights together, and stay in L2 meanwhile

  const ExpertLoads& loads;
  const int panels;  // of weight rows, each a tile wide
  const int steps;

  static __device__ int count_token_tiles(const Problem& problem, ExpertLoads& loads) {
    for (int list = threadIdx.x; list < MAX_LISTS; list += blockDim.x)
      loads.counts[list] = list < problem.lists ? __ldcg(problem.counts + list * problem.count_stride) : 0;
    __syncthreads();
    if (threadIdx.x < 32) {
      const int first = threadIdx.x * LISTS_PER_LANE;
      int own[LISTS_PER_LANE];
      int total = 0;
#pragma unroll
      for (int i = 0; i < LISTS_PER_LANE; ++i) own[i] = total += cdiv(loads.counts[first + i], TOKENS);
      int through_lane = total;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int earlier = __shfl_up_sync(~0u, through_lane, distance);
        if (threadIdx.x >= distance) through_lane += earlier;
      }
#pragma unroll
      for (int i = 0; i < LISTS_PER_LANE; ++i) loads.ends[first + i] = through_lane - total + own[i];
    }
    __syncthreads();
    return loads.ends[MAX_LISTS - 1];
  }

  // Whole tiles would leave some multiprocessors idle at the end. So teams of blocks, one for each tile of tokens,
  // take equal stretches of all the panels' steps instead (stream-K). A stretch is at least a panel long.
  // Only transposed tiles do. In the others, the mere presence of the handover slowed the multiplying loop by a tenth.
  static __device__ bool is_streamed(const Problem& problem) { return TRANSPOSED && !GROUPED && problem.handed_sums; }

  // Where the stretch of this block's team starts (0) or ends (1).
  __device__ unsigned team_edge(int side) const {
    return panels * steps * (blockIdx.x / token_tiles + side) / (gridDim.x / token_tiles);
  }

  __device__ Tile streamed_tile(const Problem& problem, int turn) const {
    const int start = team_edge(0);
    const int end = team_edge(1);
    const int panel = cdiv(end, steps) - 1 - turn;
    Tile tile;
    tile.expert = 0;
    tile.first = blockIdx.x % token_tiles * TOKENS;
    tile.tokens = min(TOKENS, problem.tokens - tile.first);
    tile.column = panel * problem.tile_width();
    tile.split = 0;
    tile.first_step = max(start - panel * steps, 0);
    tile.end_step = min(end - panel * steps, steps);
    tile.hands_over = tile.end_step < steps;
    tile.takes_over = tile.first_step > 0;
    return tile;
  }

  __device__ Tile dense_tile(const Problem& problem, unsigned number) const {
    const unsigned per_split = token_tiles * panels;
    const unsigned split = number / per_split;
    const unsigned band = number % per_split / (BAND * panels);
    const unsigned in_band = number % per_split % (BAND * panels);
    const unsigned height = min(BAND, token_tiles - band * BAND);
    Tile tile;
    tile.expert = 0;
    tile.first = (band * BAND + in_band % height) * TOKENS;
    tile.tokens = min(TOKENS, problem.tokens - tile.first);
    tile.column = in_band / height * problem.tile_width();
    tile.split = split;
    tile.first_step = steps * split / problem.splits;
    tile.end_step = steps * (split + 1) / problem.splits;
    return tile;
  }

  // An expert's tiles for one panel are neighbours, so that the panel leaves memory once.
  __device__ Tile listed_tile(const Problem& problem, unsigned number) const {
    const int lane = threadIdx.x % 32;
    const int token_tile = number / panels;
    const bool stretch_is_before = loads.ends[(lane + 1) * LISTS_PER_LANE - 1] <= token_tile;
    const int stretch = __popc(__ballot_sync(~0u, stretch_is_before)) * LISTS_PER_LANE;
    const bool is_before = lane < LISTS_PER_LANE && loads.ends[stretch + lane] <= token_tile;
    const int expert = stretch + __popc(__ballot_sync(~0u, is_before));
    const int count = loads.counts[expert];
    const unsigned height = cdiv(count, TOKENS);
    const unsigned within = number - (loads.ends[expert] - height) * panels;
    const int first = within % height * TOKENS;
    return {expert, first, min(TOKENS, count - first), int(within / height) * problem.tile_width(), 0, 0, steps};
  }

  // A pick of an expert that another rank holds is past the last list. Its tile has no tokens, and one step.
  __device__ Tile pick_tile(const Problem& problem, unsigned number) const {
    const int pick = number / panels;
    const int expert = __ldcg(problem.chosen + pick);
    const bool held = expert < problem.lists;
    return {held ? expert : 0, pick, held, int(number % panels) * problem.tile_width(), 0, 0, held ? steps : 1};
  }
};
