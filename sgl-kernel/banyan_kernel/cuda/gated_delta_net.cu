// Gated DeltaNet for short rows: the convolution, the delta rule and the gated norm in one launch.
//
// A block takes one value head of one row at a time, and holds that head's matrix in registers. Reading the matrix
// bounds the speed: a decoding row appends its update to the pending ones, and writes the matrix only when they are
// full. Only the tokens' inputs come from the kernel before, so the rest is read while that one still runs.
//
// A row goes through three phases, with a barrier between them:
//
//   mix     Three warps convolve q, k and v, with four channels to a lane. The fourth makes beta and the decay.
//   recur   Each warp takes its columns of the matrix past the tokens, so its sums over keys need only shuffles.
//   finish  Each warp norms and gates whole tokens' outputs, and the first three write the conv state.
//
// Macros, beside those of recurrent_state.cuh: KEY_HEADS, GROUP, CONV_KERNEL, CONV_LANES, CONV_WIDTH and BLOCKS_PER_SM;
// the strides of the inputs' key heads; HIDDEN, which is not 0 if the kernel projects b and a itself; KEEPS, if it
// fills the KeptInputs of gated_delta_net.py; and INPUTS_READY, if it needs nothing from the kernel before.

#include "hopper.cuh"
#include "recurrent_state.cuh"

constexpr int HEADS = KEY_HEADS * GROUP;
constexpr int EARLIER = CONV_KERNEL - 1;  // inputs in a conv state
constexpr int CHANNELS = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM;
constexpr float L2_NORM_EPS = 1e-6f;
enum Line { Q, K, V, Z };  // each is read by the warp of that number

// The columns of a route, as in state_rows.py.
constexpr int SEGMENTS = 3;
enum Column { FIRST_TOKEN, SOURCE, ENDS, LENGTH = ENDS + SEGMENTS - 1, TARGETS, ROUTE_COLUMNS = TARGETS + SEGMENTS };

using ConvStates = Paged<sizeof(Element), CONV_LANES, CONV_WIDTH>;
using Inputs = uint2[3][32];  // of q, k and v, by lane

struct alignas(16) Token {
  Inputs inputs;
  uint2 z[32];
  float4 mixed[3][32];  // q, k and v after the convolution; the output then replaces v
  float4 projected[WARPS];  // each warp's part of b, a and the stream's sum of squares
  float2 b_and_a;
  float beta, decay;
};
static_assert(sizeof(Token) == 2640, "the launcher knows this size");

__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// Sums over the lanes that differ from this one by multiples of STEP.
template <int STEP = 1>
__device__ inline float sum_lanes(float x) {
#pragma unroll
  for (int distance = STEP; distance < 32; distance *= 2) x += __shfl_xor_sync(~0u, x, distance);
  return x;
}

__device__ inline uint2 load_four(const Element* from) { return *reinterpret_cast<const uint2*>(from); }

__device__ inline void prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Each lane holds one column, so that a route takes one register and one load.
struct Route {
  int column;

  __device__ static Route of(const int* routes, int row, int rows) {
    return {row < rows ? routes[row * ROUTE_COLUMNS + lane_index() % ROUTE_COLUMNS] : 0};
  }
  __device__ int operator[](int index) const { return __shfl_sync(~0u, column, index); }
};

// ---- The delta rule ----

// Takes the state past one token, whose output replaces its v. What it wrote is left in `last_written`.
__device__ inline void recur(State& state, Token& token, float4* last_written) {
  float* own_values = reinterpret_cast<float*>(token.mixed[V]) + first_column();
  float written[COLUMNS] = {}, out[COLUMNS] = {};
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const Four k = Four::of(token.mixed[K][first_key(run) / 4]);
#pragma unroll
    for (int i = 0; i < 4 * COLUMNS; ++i)
      written[i % COLUMNS] += k.at[i / COLUMNS] * state[run][i / COLUMNS][i % COLUMNS];
  }
  const float beta = token.beta, decay = token.decay;
#pragma unroll
  for (int c = 0; c < COLUMNS; ++c) written[c] = beta * (own_values[c] - decay * sum_lanes<LANES_ACROSS>(written[c]));
  if (lane_index() < LANES_ACROSS) {
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) reinterpret_cast<float*>(last_written)[first_column() + c] = written[c];
  }
  __syncwarp();  // all lanes have read v; it also makes k be read again, for which no registers are left

#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const Four q = Four::of(token.mixed[Q][first_key(run) / 4]);
    const Four k = Four::of(token.mixed[K][first_key(run) / 4]);
#pragma unroll
    for (int i = 0; i < 4 * COLUMNS; ++i) {
      float& cell = state[run][i / COLUMNS][i % COLUMNS];
      cell = fmaf(k.at[i / COLUMNS], written[i % COLUMNS], cell * decay);
      out[i % COLUMNS] += q.at[i / COLUMNS] * cell;
    }
  }
#pragma unroll
  for (int c = 0; c < COLUMNS; ++c) {
    out[c] = sum_lanes<LANES_ACROSS>(out[c]);
    if (lane_index() < LANES_ACROSS) own_values[c] = out[c];
  }
}

// ---- The convolution ----

// This lane's four channels of q, k, v or z.
struct Channels {
  const Element* inputs;  // of the row's first token
  int token_stride;
  int first;  // among the convolution's channels
  bool exist;
};

// Where this lane's channels lie in a conv state, the oldest input first.
struct Window {
  uint2* at[EARLIER];

  __device__ Window(const ConvStates& states, int id, const Channels& channels) {
#pragma unroll
    for (int i = 0; i < EARLIER; ++i)
      at[i] = reinterpret_cast<uint2*>(states.locate(id, i * CHANNELS + (channels.exist ? channels.first : 0)));
  }
};

// This lane's inputs in shared memory. Negative offsets are those before the row.
struct History {
  Inputs* before;
  Token* tokens;
  int line;

  __device__ uint2& operator[](int offset) const {
    Inputs& inputs = offset < 0 ? before[EARLIER + offset] : tokens[offset].inputs;
    return inputs[line][lane_index()];
  }
};

using ConvWeights = uint2[CONV_KERNEL];  // as stored: the first channel's, then the next one's

__device__ inline void mix(const History& history, int offset, const ConvWeights& weights, bool exists) {
  Four mixed = {};
#pragma unroll
  for (int tap = 0; tap < CONV_KERNEL; ++tap) {
    const Four x = Four::of(history[offset - EARLIER + tap]);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const int index = c * CONV_KERNEL + tap;
      mixed.at[c] += x.at[c] * Four::of(weights[index / 4]).at[index % 4];
    }
  }
#pragma unroll
  for (int c = 0; c < 4; ++c) mixed.at[c] *= sigmoid(mixed.at[c]);
  if (history.line != V) {
    const float squares = sum_lanes(exists ? mixed.squares() : 0) + L2_NORM_EPS;
    const float scale = rsqrtf(history.line == Q ? squares * KEY_DIM : squares);
#pragma unroll
    for (int c = 0; c < 4; ++c) mixed.at[c] *= scale;
  }
  // They are rounded, as those of a long row are.
  history.tokens[offset].mixed[history.line][lane_index()] = Four::of(mixed.packed()).wide();
}

// ---- b and a ----

__device__ inline void project_gates(
    Token& token, const Element* stream, const Element* norm_weight, const Element* b_weight, const Element* a_weight) {
  float b = 0, a = 0, squares = 0;
#pragma unroll 8
  for (int first = 0; first < HIDDEN; first += 4 * THREADS) {
    const int i = first + 4 * threadIdx.x;
    if (HIDDEN % (4 * THREADS) && i >= HIDDEN) break;
    const Four x = Four::of(load_four(stream + i)), norm = Four::of(load_four(norm_weight + i));
    const Four for_b = Four::of(load_four(b_weight + i)), for_a = Four::of(load_four(a_weight + i));
    squares += x.squares();
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      b += x.at[c] * norm.at[c] * for_b.at[c];
      a += x.at[c] * norm.at[c] * for_a.at[c];
    }
  }
  const float4 sums = {sum_lanes(b), sum_lanes(a), sum_lanes(squares), 0};
  if (lane_index() == 0) token.projected[threadIdx.x / 32] = sums;
}

__device__ inline float2 projected_gates(const Token& token, float eps) {
  float b = 0, a = 0, squares = 0;
#pragma unroll
  for (const float4& part : token.projected) b += part.x, a += part.y, squares += part.z;
  const float scale = rsqrtf(squares / max(HIDDEN, 1) + eps);
  return {b * scale, a * scale};
}

__device__ inline void set_gates(Token& token, float2 b_and_a, float A_log, float dt_bias) {
  const float dt = b_and_a.y + dt_bias;
  const float softplus = fmaxf(dt, 0) + log1pf(__expf(-fabsf(dt)));
  if (KEEPS) token.b_and_a = b_and_a;
  token.beta = sigmoid(b_and_a.x);
  token.decay = __expf(-__expf(A_log) * softplus);
}

// ---- Kept inputs ----

// The index of a token among the kept ones, or -1. It is at most the token's own number, and seldom far below.
__device__ inline int find_kept(const int* kept_tokens, int num_kept, int token) {
  for (int last = min(token, num_kept - 1); last >= 0; last -= 32) {
    const int index = last - lane_index();
    const unsigned matches = __ballot_sync(~0u, index >= 0 && kept_tokens[index] == token);
    if (matches) return last + 1 - __ffs(matches);
  }
  return -1;
}

__device__ inline void keep_qkv(const History& history, int length, Element* to) {
#pragma unroll 1
  for (int t = 0; t < length; ++t) *reinterpret_cast<uint2*>(to + t * CHANNELS) = history[t];
}

__device__ inline void keep_gates(const Token& token, Element* to) {
  const unsigned pair = pack(token.b_and_a.x, token.b_and_a.y);
  to[0] = Element(pair);
  to[HEADS] = Element(pair >> 16);
}

// ---- The output ----

__device__ inline void write_output(const Token& token, uint2 norm_weight, float eps, Element* to) {
  const bool exists = 4 * lane_index() < VALUE_DIM;
  const Four weight = Four::of(norm_weight), z = Four::of(token.z[lane_index()]);
  Four out = Four::of(token.mixed[V][lane_index()]);
  const float scale = rsqrtf(sum_lanes(exists ? out.squares() : 0) / VALUE_DIM + eps);
#pragma unroll
  for (int c = 0; c < 4; ++c) out.at[c] *= scale * weight.at[c] * z.at[c] * sigmoid(z.at[c]);
  if (exists) reinterpret_cast<uint2*>(to)[lane_index()] = out.packed();
}

// With HIDDEN, `ba` is the weight [b and a, HIDDEN]. Otherwise it is the product [tokens, b and a].
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) gated_delta_net(
    const Element* q, const Element* k, const Element* v, int qkv_stride, const Element* z, int z_stride,
    const Element* ba, int ba_stride, const Element* stream, const Element* stream_norm, float stream_eps,
    const Element* conv_weight, const float* A_log, const float* dt_bias, const Element* norm_weight, float norm_eps,
    char* conv_pool, const int* conv_page_lists, int conv_pages, int conv_offset,
    char* ssm_pool, const int* ssm_page_lists, int ssm_pages, int ssm_offset,
    char* pending_pool, const int* pending_page_lists, int pending_pages, int pending_offset,
    Element* kept_qkv, Element* kept_ba, const int* kept_tokens, int num_kept,
    const int* routes, int rows, int* arrivals, int arrivals_stride, Element* out) {
  extern __shared__ Token tokens[];
  __shared__ Inputs inputs_before[EARLIER];
  __shared__ Pending pending;
  __shared__ float4 last_written[VALUE_DIM / 4];
  __shared__ bool arrived_last;
  __shared__ int first_kept;
  const PendingLists pending_lists = {pending_pool, pending_page_lists, pending_pages, pending_offset};
  const ConvStates conv_states = {conv_pool, conv_page_lists, conv_pages, conv_offset};
  const SsmStates ssm_states = {ssm_pool, ssm_page_lists, ssm_pages, ssm_offset};
  const int warp = warp_index(), lane = lane_index();
  const History history = {inputs_before, tokens, warp};
  release_successor();

  Route next_route = Route::of(routes, blockIdx.x / HEADS, rows);
  for (int item = blockIdx.x;; item += gridDim.x) {
    const int row = item / HEADS, head = item % HEADS;
    const int key_head = head / GROUP, member = head % GROUP;
    const Route route = next_route;
    next_route = Route::of(routes, (item + gridDim.x) / HEADS, rows);
    const int first_token = route[FIRST_TOKEN], source = route[SOURCE], length = route[LENGTH];
    if (!length) break;

    auto own_channels = [&]() -> Channels {
      const int value = member * VALUE_DIM + 4 * lane;
      const bool has_value = 4 * lane < VALUE_DIM;
      const Wide qkv_start = Wide(first_token) * qkv_stride;
      const Wide z_start = Wide(first_token) * z_stride;
      if (warp == Z) return {z + z_start + key_head * Z_HEAD_STRIDE + value, z_stride, 0, has_value};
      if (warp == V) {
        const int first = 2 * KEY_HEADS * KEY_DIM + key_head * GROUP * VALUE_DIM + value;
        return {v + qkv_start + key_head * V_HEAD_STRIDE + value, qkv_stride, first, has_value};
      }
      const int first = (warp * KEY_HEADS + key_head) * KEY_DIM + 4 * lane;
      const Element* own = (warp == Q ? q : k) + qkv_start + key_head * QK_HEAD_STRIDE + 4 * lane;
      return {own, qkv_stride, first, 4 * lane < KEY_DIM};
    };
    const Channels channels = own_channels();
    const int b_index = key_head * BA_HEAD_STRIDE + member, a_index = b_index + A_OFFSET;

    // All pages are looked up at once, and the small reads go ahead of the large one.
    const Matrix source_matrix(ssm_states, source, head);
    const PendingPieces source_pending(pending_lists, source, head);
    const Window source_window(conv_states, source, channels);
    const bool convolves = warp != Z && channels.exist;
    ConvWeights conv_weights = {};
    if (convolves) {
#pragma unroll
      for (int i = 0; i < CONV_KERNEL; ++i)
        conv_weights[i] = load_four(conv_weight + channels.first * CONV_KERNEL + 4 * i);
#pragma unroll
      for (int i = 0; i < EARLIER; ++i) {
        if (source) fetch<8>(&history[i - EARLIER], source_window.at[i]);
        else history[i - EARLIER] = {0, 0};
      }
    }
    if (source) source_pending.fetch_into(pending);
    if (KEEPS && warp == Z) {
      const int found = route[TARGETS + SEGMENTS - 1] ? -1 : find_kept(kept_tokens, num_kept, first_token);
      if (lane == 0) first_kept = found;
    }

    // Only a block's first row can be ahead of the kernel before.
    const bool must_wait = !INPUTS_READY && item == blockIdx.x;
    const auto fetch_inputs = [&] {
#pragma unroll 1
      for (int t = 0; t < length && channels.exist; ++t)
        fetch<8>(warp == Z ? &tokens[t].z[lane] : &history[t], channels.inputs + t * channels.token_stride);
    };
    if (!must_wait) fetch_inputs();
    State state;
    if (source) load_state(state, source_matrix);
    else clear_state(state);
    const float own_A_log = A_log[head], own_dt_bias = dt_bias[head];
    const uint2 own_norm_weight = load_four(norm_weight + 4 * lane % VALUE_DIM);
    const Element* b_weight = ba + b_index * HIDDEN;
    const Element* a_weight = ba + a_index * HIDDEN;
    if (HIDDEN && threadIdx.x < 2) prefetch(lane ? a_weight : b_weight, HIDDEN * sizeof(Element));

    if (must_wait) {
      await_predecessor();
      fetch_inputs();
    }
    if (HIDDEN) {
#pragma unroll 1
      for (int t = 0; t < length; ++t)
        project_gates(tokens[t], stream + (first_token + t) * HIDDEN, stream_norm, b_weight, a_weight);
      __syncthreads();
    }
    if (warp == Z && lane < length) {
      const Element* own = ba + Wide(first_token + lane) * ba_stride;
      const float2 gates =
          HIDDEN ? projected_gates(tokens[lane], stream_eps) : float2{widen(own[b_index]), widen(own[a_index])};
      set_gates(tokens[lane], gates, own_A_log, own_dt_bias);
    }
    await_fetches();
#pragma unroll 1
    for (int t = 0; t < length && warp != Z; ++t) mix(history, t, conv_weights, channels.exist);
    __syncthreads();

    // A group's heads all read the conv state of q and k. The last to be done with it writes it, and resets the count.
    int* counter = arrivals + row * arrivals_stride + key_head;
    const unsigned earlier = threadIdx.x == 0 ? atomicInc(reinterpret_cast<unsigned*>(counter), GROUP - 1) : 0;
    const int num_pending = source ? int(pending.length) : 0;
#pragma unroll 1
    for (int i = 0; i < num_pending; ++i) apply_update(state, pending.updates[i], pending.decays[i]);
    const bool in_place = route[TARGETS + SEGMENTS - 1] == source && source;
    const bool appends = in_place && length == 1 && num_pending < MAX_PENDING;
    int done = 0;
#pragma unroll 1
    for (int segment = 0; segment < SEGMENTS; ++segment) {
      const int end = route[ENDS + segment], target = route[TARGETS + segment];
#pragma unroll 1
      for (; done < end; ++done) recur(state, tokens[done], last_written);
      if (!target || (appends && target == source)) continue;
      store_state(state, target == source ? source_matrix : Matrix(ssm_states, target, head));
      clear_pending(pending_lists, target, head);
    }
    if (threadIdx.x == 0) arrived_last = earlier == GROUP - 1;
    __syncthreads();

    if (appends)
      append_update(tokens[0].mixed[K], last_written, tokens[0].decay, num_pending, pending_lists, source, head);
    // The warps take tokens from the last down, so that a row's only token goes to the warp without a conv state.
#pragma unroll 1
    for (int t = WARPS - 1 - warp; t < length; t += WARPS)
      write_output(tokens[t], own_norm_weight, norm_eps, out + (Wide(first_token + t) * HEADS + head) * VALUE_DIM);
    const bool saves = warp == V || (warp != Z && arrived_last);
#pragma unroll 1
    for (int segment = 0; segment < SEGMENTS && saves; ++segment) {
      const int end = route[ENDS + segment], target = route[TARGETS + segment];
      if (!target || !channels.exist) continue;
      const Window window(conv_states, target, channels);
#pragma unroll
      for (int i = 0; i < EARLIER; ++i) *window.at[i] = history[end - EARLIER + i];
    }
    if (KEEPS && first_kept >= 0) {
      if (convolves) keep_qkv(history, length, kept_qkv + first_kept * CHANNELS + channels.first);
      if (warp == Z && lane < length) keep_gates(tokens[lane], kept_ba + (first_kept + lane) * 2 * HEADS + head);
    }
    __syncthreads();
  }
  if (blockIdx.x == 0) await_predecessor();
}
