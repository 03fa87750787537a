// A running softmax in base 2, over scores as they lie in a warpgroup's registers.

constexpr float NOTHING = -1e30f;  // the peak score of a row that has seen no key: finite, so that differences are
constexpr float LOG2_E = 1.4426950409f;

// Where a row's token lies among the keys. Bit d of `skips` hides the key d places before it.
struct Place {
  int position;
  Wide skips;
};

struct Scaling {
  float scale;  // from a product of query and key to a score in base 2
  float cap;    // with CAPPED, in base 2 too
};

__device__ inline float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Makes each product cap * tanh(score / cap). The hardware's tanh has too few bits for a cap of 50.
__device__ inline void apply_cap(float (&scores)[SCORES], Scaling scaling) {
  const float steepness = 2 * LOG2_E * scaling.scale / scaling.cap;
#pragma unroll
  for (int i = 0; i < SCORES; ++i) {
    scores[i] = scaling.cap - __fdividef(2 * scaling.cap, 1 + exp2_fast(scores[i] * steepness));
  }
}

// Hides the scores that the rows at `places` may not see, in the block that starts at key `first`.
__device__ inline void apply_mask(float (&scores)[SCORES], const Job& job, int first, const Place (&places)[2]) {
  const int present = max(0, min(KEYS, job.end - first));
  const int slid_piece = present / PIECE * PIECE;  // the last piece's keys lie at its end
  const int slide = PIECE - present % PIECE;
#pragma unroll
  for (int i = 0; i < SCORES; ++i) {
    const int column = column_of(i);
    const int key = column < slid_piece ? column : column < slid_piece + slide ? KEYS : column - slide;
    const int position = places[i / 2 % 2].position - first;
    const Wide skips = TREES ? places[i / 2 % 2].skips : 0;
    const bool is_skipped = position - key < 64 && skips >> ((position - key) & 63) & 1;
    const bool is_too_old = WINDOW && key <= position - __popcll(skips) - WINDOW;
    if (key > min(position, present - 1) || is_skipped || is_too_old) scores[i] = __int_as_float(0xff800000);
  }
}

// A thread's share of two rows.
struct Softmax {
  float peak[2] = {NOTHING, NOTHING};
  float mass[2] = {};
  float fade[2];  // what the sums so far have to be multiplied by, after a fold

  // A sink is a first score, without a value. Four threads share a row's mass.
  __device__ void start_with_sink(int row, float sink) {
    peak[row] = sink * LOG2_E;
    mass[row] = 0.25f;
  }

  // Turns scores into weights.
  __device__ void fold(float (&scores)[SCORES], float scale) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float best = scores[2 * row];
#pragma unroll
      for (int i = 1; i < SCORES / 2; ++i) best = fmaxf(best, scores[i / 2 * 4 + 2 * row + i % 2]);
      best = fmaxf(best, __shfl_xor_sync(~0u, best, 1));
      best = fmaxf(best, __shfl_xor_sync(~0u, best, 2));
      best = fmaxf(peak[row], best * scale);
      fade[row] = exp2_fast(peak[row] - best);
      peak[row] = best;

      float sum = 0;
#pragma unroll
      for (int i = 0; i < SCORES / 2; ++i) {
        float& score = scores[i / 2 * 4 + 2 * row + i % 2];
        score = exp2_fast(fmaf(score, scale, -best));
        sum += score;
      }
      mass[row] = mass[row] * fade[row] + sum;
    }
  }

  __device__ float whole_mass(int row) const {
    const float half = mass[row] + __shfl_xor_sync(~0u, mass[row], 1);
    return fmaxf(half + __shfl_xor_sync(~0u, half, 2), 1e-30f);
  }
};

// Deep in a long context few blocks raise a peak, so a warp usually has nothing to do here.
__device__ inline void apply_fade(float (&result)[RESULTS], const float (&fade)[2]) {
  constexpr bool CHECKS_FIRST = VALUE_DIM != 128;  // at that width, the branch was measured to cost more than it saves
  if (!CHECKS_FIRST || __any_sync(~0u, fade[0] != 1 || fade[1] != 1)) {
#pragma unroll
    for (int i = 0; i < RESULTS; ++i) result[i] *= fade[i / 2 % 2];
  }
  pin(result);
}
