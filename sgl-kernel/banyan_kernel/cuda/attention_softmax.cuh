// A running softmax in base 2, over scores as they lie in a warpgroup's registers.

constexpr float NOTHING = -1e30f;  // the peak score of a row that has seen no key: finite, so that differences are
constexpr float LOG2_E = 1.4426950409f;
constexpr int HEADROOM = 8;  // the largest weight is 2 to this power, so that fp16 holds the small ones of a long row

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

// Bit j stands for the j-th of a thread's columns in a row. This sets those of the columns before `column`.
__device__ inline unsigned columns_before(int column) {
  const int count = column / 8 * 2 + min(max(column % 8 - int(threadIdx.x % 4) * 2, 0), 2);
  return __funnelshift_lc(~0u, 0, count);
}

// Which keys of a block lie in which columns. If the job ends within a piece, that piece's keys lie at its end.
struct Columns {
  int keys;
  int gap_start;
  int gap;

  __device__ Columns(int keys) : keys(keys), gap_start(keys / PIECE * PIECE), gap(-keys & (PIECE - 1)) {}

  // The bits of the keys first:end.
  __device__ unsigned of_keys(int first, int end) const {
    const auto bits_before = [&](int key) {
      key = max(0, min(key, keys));
      return columns_before(key <= gap_start ? key : key + gap);
    };
    const unsigned in_gap = columns_before(gap_start + gap) & ~columns_before(gap_start);
    return bits_before(end) & ~bits_before(first) & ~in_gap;
  }

  // The bits of the keys that a tree hides from the token at `position`.
  __device__ unsigned skipped(int position, Wide skips) const {
    unsigned bits = 0;
#pragma unroll 1
    for (int j = 0; j < SCORES / 2; ++j) {
      const int column = column_of(j / 2 * 4 + j % 2);
      const unsigned age = position - (column < gap_start ? column : column - gap);
      if (age < 64) bits |= unsigned(skips >> age & 1) << j;
    }
    return bits;
  }
};

// Hides the scores that the rows at `places` may not see, in the block that starts at key `first`.
__device__ inline void apply_mask(float (&scores)[SCORES], const Job& job, int first, const Place (&places)[2]) {
  const Columns columns(max(0, min(KEYS, job.end - first)));
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int position = places[row].position - first;
    const Wide skips = TREES ? places[row].skips : 0;
    const int oldest = WINDOW ? position - __popcll(skips) - WINDOW + 1 : 0;
    unsigned seen = columns.of_keys(oldest, position + 1);
    if (skips) seen &= ~columns.skipped(position, skips);
#pragma unroll
    for (int j = 0; j < SCORES / 2; ++j) {
      if (!(seen >> j & 1)) scores[j / 2 * 4 + 2 * row + j % 2] = __int_as_float(0xff800000);
    }
  }
}

// A thread's share of two rows.
struct Softmax {
  float peak[2] = {NOTHING, NOTHING};  // less the HEADROOM
  float mass[2] = {};
  float fade[2];  // what the sums so far have to be multiplied by, after a fold

  // A sink is a first score, without a value. Four threads share a row's mass.
  __device__ void start_with_sink(int row, float sink) {
    peak[row] = sink * LOG2_E - HEADROOM;
    mass[row] = (1 << HEADROOM) / 4;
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
      best = fmaxf(peak[row], fmaf(best, scale, -HEADROOM));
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
