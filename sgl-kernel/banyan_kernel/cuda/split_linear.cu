// x [tokens <= ROWS, inputs] @ weight [outputs, inputs].T + bias, as `splits` partial products [splits, tokens, width]
// that the next kernel adds up. With GATE there is one split, and it is activation(gate) * up, of half the width.
// With FP8, both are codes with a scale for each row, and `inputs` counts pairs of them.
//
// Reading the weights bounds it. A block takes PANELS of 128 weight rows against one split of the inputs. Its ring
// fills with weights before it waits for its predecessor, so memory stays busy through the small kernels in between.

#include "hopper.cuh"

enum { NONE, SILU, GELU_TANH };

constexpr int GROUPS = (ROWS + 63) / 64;       // consumer warpgroups, of 64 tokens each; one more warp produces
constexpr int COLUMNS = GATE ? 64 : 128;       // that a panel gives
constexpr int X_BYTES = ROWS * LINE_BYTES, PANEL_BYTES = 128 * LINE_BYTES;
constexpr int STAGE_BYTES = X_BYTES + PANELS * PANEL_BYTES;  // x is first: a product reads 64 lines of it regardless

extern "C" __global__ void __launch_bounds__(128 * GROUPS + 32)
    split_linear(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight, const Element* bias,
                 const float* x_scales, const float* weight_scales, Element* out, int tokens, int inputs, int width,
                 int splits) {
  extern __shared__ __align__(1024) char stages[];
  __shared__ Ring<STAGES> ring;
  __shared__ float scales[FP8 ? PANELS : 1][FP8 ? 128 : 1];
  if (threadIdx.x == 0) ring.init(4 * GROUPS);
  __syncthreads();
  if (!LATE) release_successor();

  const int warp = warp_index(), split = blockIdx.x % splits, first_column = blockIdx.x / splits * PANELS * COLUMNS;
  const int lines = (inputs + LINE - 1) / LINE, first = lines * split / splits;
  const int steps = lines * (split + 1) / splits - first;
  const int second_half = GATE ? width : 64;  // how far a panel's last 64 weight rows lie from its first
  const auto stage = [&](unsigned step) { return address_of(stages) + step % STAGES * STAGE_BYTES; };

  if (warp == 4 * GROUPS) {
    if (threadIdx.x % 32) return;
    const auto fetch_weights = [&](int step) {
      ring.await_empty(step);
      ring.filling(step).arrive_expecting(STAGE_BYTES);
#pragma unroll
      for (int half = 0; half < 2 * PANELS; ++half) {
        const int row = first_column + half / 2 * COLUMNS + half % 2 * second_half;
        const Address to = stage(step) + X_BYTES + half * PANEL_BYTES / 2;
        load_box(to, weight, (first + step) * LINE, row, 0, ring.filling(step), READ_ONCE);
      }
    };
    for (int step = 0; step < min(steps, STAGES); ++step) fetch_weights(step);
    await_predecessor();
    for (int step = 0; step < steps; ++step) {
      if (step >= STAGES) fetch_weights(step);
      load_box(stage(step), x, (first + step) * LINE, 0, 0, ring.filling(step), READ_AGAIN);
    }
    return;
  }

  if (FP8 && threadIdx.x < 128) {
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const int column = first_column + panel * COLUMNS + threadIdx.x % COLUMNS;
      scales[panel][threadIdx.x] = column < width ? weight_scales[column + threadIdx.x / COLUMNS * width] : 0;
    }
  }
  await_predecessor();
  if (LATE) release_successor();  // which may then read x without waiting
  const int first_token = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;  // a thread has this one, and the eighth after
  const auto scale_of = [&](int token) { return FP8 && token < tokens ? __ldcg(x_scales + token) : 1; };
  const float token_scales[] = {scale_of(first_token), scale_of(first_token + 8)};
  float sums[PANELS][64];
  for (int step = 0; step < steps; ++step) {
    ring.await_full(step);
    begin_products();
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      const Address a = stage(step) + warp / 4 * 64 * LINE_BYTES;
      multiply_lines(sums[panel], a, stage(step) + X_BYTES + panel * PANEL_BYTES, step > 0);
    }
    end_batch();
    finish_products<0>();
    ring.release(step);
  }
  if (FP8) asm volatile("bar.sync 1, %0;" ::"n"(128 * GROUPS) : "memory");  // for `scales`

#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) {
    pin(sums[panel]);
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i += 2) {
      const int token = first_token + i / 2 % 2 * 8;
      const int column = first_column + panel * COLUMNS + column_of(i);
      if (token >= tokens || column >= width) continue;
      const auto biased = [&](int j, int at) {
        const float scale = FP8 ? token_scales[i / 2 % 2] * scales[panel][column_of(j)] : 1;
        return sums[panel][j] * scale + (BIASED && split == 0 ? widen(bias[at]) : 0);
      };
      const auto result = [&](int j) {
        const float own = biased(i + j, column + j);
        return GATE ? activate(own, GATE == SILU) * biased((i + j + 32) % 64, column + j + width) : own;
      };
      *(unsigned*)(out + (size_t)(split * tokens + token) * width + column) = pack(result(0), result(1));
    }
  }
}
