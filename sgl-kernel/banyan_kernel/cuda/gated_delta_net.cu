// Gated DeltaNet for short rows: the convolution, the delta rule and the gated norm in one launch.
//
// A block takes one value head of one row at a time, and holds that head's state in registers. Reading the state bounds
// the speed: a decoding row appends its update to the pending ones, and writes the state only when they are full.
// Only the tokens' inputs come from the kernel before, so the rest is read while that
// one still runs. A row goes through three phases, with a barrier between them:
//
//   mix     Three warps convolve q, k and v, with four channels to a lane. The fourth makes beta and the decay.
//   recur   Each warp takes a quarter of the state's columns past the tokens, so its sums over keys need only shuffles.
//   finish  Each warp norms and gates whole tokens' outputs, and the first three write the conv state.
//
// Macros: the sizes KEY_HEADS, GROUP, KEY_DIM, VALUE_DIM and CONV_KERNEL; the strides of the inputs' key heads; the
// lanes and widths of the three pools; FP16 for the inputs and STATE_FORMAT for the state; and
// HIDDEN, which is not 0 if the kernel projects b and a from the residual stream itself.

#include "hopper.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS;
constexpr int HEADS = KEY_HEADS * GROUP;
constexpr int KEPT = CONV_KERNEL - 1;
constexpr int CHANNELS = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM;
constexpr float L2_NORM_EPS = 1e-6f;
enum Line { Q, K, V, Z, WRITTEN };  // the first four also name the warp that reads them

// The columns of a route, as in state_rows.py.
constexpr int SEGMENTS = 3;
enum Column { FIRST_TOKEN, SOURCE, ENDS, LENGTH = ENDS + SEGMENTS - 1, TARGETS, ROUTE_COLUMNS = TARGETS + SEGMENTS };

// A lane holds 16 adjacent bytes of some of the state's rows. Those rows come in runs of four, which lie in one stretch.
enum StateFormat { FLOAT32, BFLOAT16, FLOAT16 };
constexpr int STATE_BYTES = STATE_FORMAT == FLOAT32 ? 4 : 2;
constexpr int COLUMNS = 16 / STATE_BYTES;
constexpr int LANES_ACROSS = VALUE_DIM / WARPS / COLUMNS, LANES_DOWN = 32 / LANES_ACROSS;
constexpr int RUNS = KEY_DIM / (4 * LANES_DOWN);
using State = float[RUNS][4][COLUMNS];

struct Token {
  float4 lines[5][32];  // first the inputs, in each lane's place; then q, k and v, and the output in place of v
  float4 projected[WARPS];  // each warp's part of b, a and the stream's sum of squares
  float beta, decay;
};
static_assert(sizeof(Token) == 2640, "the launcher knows this size");

__device__ inline int lane_index() { return threadIdx.x % 32; }
__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// Sums over the lanes that differ from this one by multiples of STEP.
template <int STEP = 1>
__device__ inline float sum_lanes(float x) {
#pragma unroll
  for (int distance = STEP; distance < 32; distance *= 2) x += __shfl_xor_sync(~0u, x, distance);
  return x;
}

struct Four {
  float at[4];

  __device__ static Four of(float4 x) { return {x.x, x.y, x.z, x.w}; }
  __device__ static Four of(uint2 x) { return {widen(x.x), widen(x.x >> 16), widen(x.y), widen(x.y >> 16)}; }
  __device__ uint2 packed() const { return {pack(at[0], at[1]), pack(at[2], at[3])}; }
  __device__ float4 wide() const { return {at[0], at[1], at[2], at[3]}; }
  __device__ float squares() const { return at[0] * at[0] + at[1] * at[1] + at[2] * at[2] + at[3] * at[3]; }
};

__device__ inline uint2 load_four(const Element* from) { return *reinterpret_cast<const uint2*>(from); }

// A PagedState, as in states.py.
template <int BYTES, int LANES, int WIDTH>
struct Paged {
  char* pool;
  const int* page_lists;
  int pages, offset;

  __device__ char* locate(int state, int element) const {
    unsigned flat = offset + element, stretch = flat / WIDTH;
    Wide page = page_lists[state + stretch / LANES];
    return pool + ((Wide(stretch % LANES) * pages + page) * WIDTH + flat % WIDTH) * BYTES;
  }
};
using ConvStates = Paged<sizeof(Element), CONV_LANES, CONV_WIDTH>;
using PendingLists = Paged<sizeof(float), PENDING_LANES, PENDING_WIDTH>;
using SsmStates = Paged<STATE_BYTES, SSM_LANES, SSM_WIDTH>;

// Each lane holds one column, so that a route takes one register and one load.
struct Route {
  int column;

  __device__ static Route of(const int* routes, int row, int rows) {
    return {row < rows ? routes[row * ROUTE_COLUMNS + lane_index() % ROUTE_COLUMNS] : 0};
  }
  __device__ int operator[](int index) const { return __shfl_sync(~0u, column, index); }
};

// ---- The ssm state ----

__device__ inline int first_key(int run) { return (run * LANES_DOWN + lane_index() / LANES_ACROSS) * 4; }
__device__ inline int first_column() { return (threadIdx.x / 32 * LANES_ACROSS + threadIdx.x % LANES_ACROSS) * COLUMNS; }

__device__ inline char* locate_run(const SsmStates& states, int id, int head, int run) {
  return states.locate(id, (head * KEY_DIM + first_key(run)) * VALUE_DIM) + first_column() * STATE_BYTES;
}

__device__ inline void load_columns(float (&columns)[COLUMNS], const char* from) {
  unsigned words[4];
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(from));
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) {
    if constexpr (STATE_FORMAT == FLOAT32) columns[i] = __uint_as_float(words[i]);
    if constexpr (STATE_FORMAT == BFLOAT16) columns[i] = __uint_as_float(i % 2 ? words[i / 2] & ~0xffffu : words[i / 2] << 16);
    if constexpr (STATE_FORMAT == FLOAT16) asm("cvt.f32.f16 %0, %1;" : "=f"(columns[i]) : "h"(Element(words[i / 2] >> i % 2 * 16)));
  }
}

__device__ inline void store_columns(const float (&columns)[COLUMNS], char* to) {
  unsigned words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float low = columns[i * COLUMNS / 4], high = columns[(i + 1) * COLUMNS / 4 - 1];
    if constexpr (STATE_FORMAT == FLOAT32) words[i] = __float_as_uint(low);
    if constexpr (STATE_FORMAT == BFLOAT16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words[i]) : "f"(high), "f"(low));
    if constexpr (STATE_FORMAT == FLOAT16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(words[i]) : "f"(high), "f"(low));
  }
  asm volatile("st.global.v4.b32 [%4], {%0, %1, %2, %3};" ::"r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(to));
}

__device__ inline void load_state(State& state, const SsmStates& states, int id, int head) {
  if (!id) {
#pragma unroll
    for (int i = 0; i < RUNS * 4 * COLUMNS; ++i) state[i / (4 * COLUMNS)][i / COLUMNS % 4][i % COLUMNS] = 0;
    return;
  }
  const char* runs[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) runs[run] = locate_run(states, id, head, run);
#pragma unroll
  for (int i = 0; i < RUNS * 4; ++i) load_columns(state[i / 4][i % 4], runs[i / 4] + i % 4 * VALUE_DIM * STATE_BYTES);
}

__device__ inline void store_state(const State& state, const SsmStates& states, int id, int head) {
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    char* to = locate_run(states, id, head, run);
#pragma unroll
    for (int i = 0; i < 4; ++i) store_columns(state[run][i], to + i * VALUE_DIM * STATE_BYTES);
  }
}

__device__ inline void prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// One head's list, as in gated_delta_net.py.
constexpr int MAX_PENDING = 3;
struct Pending {
  float length, decays[MAX_PENDING];
  struct Update {
    float4 k[KEY_DIM / 4], written[VALUE_DIM / 4];
  } updates[MAX_PENDING];
};
constexpr int PENDING_FLOATS = sizeof(Pending) / 4;

__device__ inline void fetch_pending(Pending& pending, const PendingLists& lists, int id, int head) {
#pragma unroll
  for (int first = 0; first < PENDING_FLOATS; first += 4 * THREADS) {
    const int i = first + 4 * threadIdx.x;
    if (i < PENDING_FLOATS)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                   ::"r"(address_of(&pending) + 4 * i), "l"(lists.locate(id, head * PENDING_FLOATS + i)) : "memory");
  }
}

__device__ inline void apply_update(State& state, const Pending::Update& update, float decay) {
  const float* own = reinterpret_cast<const float*>(update.written) + first_column();
  float written[COLUMNS];
#pragma unroll
  for (int c = 0; c < COLUMNS; ++c) written[c] = own[c];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const Four k = Four::of(update.k[first_key(run) / 4]);
#pragma unroll
    for (int i = 0; i < 4 * COLUMNS; ++i) {
      float& cell = state[run][i / COLUMNS][i % COLUMNS];
      cell = fmaf(k.at[i / COLUMNS], written[i % COLUMNS], cell * decay);
    }
  }
}

__device__ inline void append_update(const Token& token, int index, const PendingLists& lists, int id, int head) {
  const int header = head * PENDING_FLOATS;
  const int i = 4 * threadIdx.x;
  if (i < KEY_DIM + VALUE_DIM)
    *reinterpret_cast<float4*>(lists.locate(id, header + 1 + MAX_PENDING + index * (KEY_DIM + VALUE_DIM) + i)) =
        i < KEY_DIM ? token.lines[K][i / 4] : token.lines[WRITTEN][(i - KEY_DIM) / 4];
  if (threadIdx.x == THREADS / 2) {
    float* list = reinterpret_cast<float*>(lists.locate(id, header));
    list[0] = index + 1;
    list[1 + index] = token.decay;
  }
}

// Takes the state past one token, whose output replaces its v.
__device__ inline void recur(State& state, Token& token) {
  float* own_values = reinterpret_cast<float*>(token.lines[V]) + first_column();
  float written[COLUMNS] = {}, out[COLUMNS] = {};
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const Four k = Four::of(token.lines[K][first_key(run) / 4]);
#pragma unroll
    for (int i = 0; i < 4 * COLUMNS; ++i) written[i % COLUMNS] += k.at[i / COLUMNS] * state[run][i / COLUMNS][i % COLUMNS];
  }
  const float beta = token.beta, decay = token.decay;
#pragma unroll
  for (int c = 0; c < COLUMNS; ++c) written[c] = beta * (own_values[c] - decay * sum_lanes<LANES_ACROSS>(written[c]));
  if (lane_index() < LANES_ACROSS) {
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) reinterpret_cast<float*>(token.lines[WRITTEN])[first_column() + c] = written[c];
  }
  __syncwarp();  // all lanes have read v; it also makes k be read again, for which no registers are left

#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const Four q = Four::of(token.lines[Q][first_key(run) / 4]), k = Four::of(token.lines[K][first_key(run) / 4]);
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

  // Input `offset` of the row. Those before the row are in its source.
  __device__ uint2 input(int offset, const ConvStates& states, int source) const {
    if (offset >= 0) return load_four(inputs + offset * token_stride);
    if (!source) return {0, 0};
    return *reinterpret_cast<const uint2*>(states.locate(source, (KEPT + offset) * CHANNELS + first));
  }
};

struct Convolution {
  uint2 window[KEPT];  // the oldest first
  uint2 weights[CONV_KERNEL];  // as stored: the first channel's, then the next one's

  __device__ void load(const Channels& channels, const Element* weight, const ConvStates& states, int source) {
#pragma unroll
    for (int i = 0; i < KEPT; ++i) window[i] = channels.input(i - KEPT, states, source);
#pragma unroll
    for (int i = 0; i < CONV_KERNEL; ++i) weights[i] = load_four(weight + channels.first * CONV_KERNEL + 4 * i);
  }

  __device__ Four advance(uint2 input) {
    Four total = {};
#pragma unroll
    for (int tap = 0; tap < CONV_KERNEL; ++tap) {
      const Four x = Four::of(tap < KEPT ? window[tap] : input);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const int index = c * CONV_KERNEL + tap;
        total.at[c] += x.at[c] * Four::of(weights[index / 4]).at[index % 4];
      }
    }
#pragma unroll
    for (int i = 0; i < KEPT; ++i) window[i] = i + 1 < KEPT ? window[i + 1] : input;
#pragma unroll
    for (int c = 0; c < 4; ++c) total.at[c] *= sigmoid(total.at[c]);
    return total;
  }
};

// Starts to copy all the row's inputs at once, each to the place where its lane later leaves the result.
__device__ inline void fetch_inputs(Token* tokens, int length, int line, const Channels& channels) {
#pragma unroll 1
  for (int t = 0; t < length && channels.exist; ++t)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;"
                 ::"r"(address_of(&tokens[t].lines[line][lane_index()])), "l"(channels.inputs + t * channels.token_stride)
                 : "memory");
}

__device__ inline uint2 fetched(const float4& place) { return {__float_as_uint(place.x), __float_as_uint(place.y)}; }

__device__ inline void mix(Token& token, int line, Convolution& convolution, bool exists) {
  float4& place = token.lines[line][lane_index()];
  Four mixed = convolution.advance(fetched(place));
  if (line != V) {
    const float squares = sum_lanes(exists ? mixed.squares() : 0) + L2_NORM_EPS;
    const float scale = rsqrtf(line == Q ? squares * KEY_DIM : squares);
#pragma unroll
    for (int c = 0; c < 4; ++c) mixed.at[c] *= scale;
  }
  place = Four::of(mixed.packed()).wide();  // rounded, as the inputs of a long row are
}

__device__ inline void save_conv_state(const Channels& channels, const ConvStates& states, int source, int target, int end) {
  uint2 window[KEPT];
#pragma unroll
  for (int i = 0; i < KEPT; ++i) window[i] = channels.input(end - KEPT + i, states, source);
#pragma unroll
  for (int i = 0; i < KEPT; ++i) *reinterpret_cast<uint2*>(states.locate(target, i * CHANNELS + channels.first)) = window[i];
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
  token.beta = sigmoid(b_and_a.x);
  token.decay = __expf(-__expf(A_log) * softplus);
}

// ---- The output ----

__device__ inline void write_output(const Token& token, uint2 norm_weight, float eps, Element* to) {
  const bool exists = 4 * lane_index() < VALUE_DIM;
  const Four weight = Four::of(norm_weight), z = Four::of(fetched(token.lines[Z][lane_index()]));
  Four out = Four::of(token.lines[V][lane_index()]);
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
    const int* routes, int rows, int* arrivals, int arrivals_stride, Element* out) {
  extern __shared__ Token tokens[];
  __shared__ Pending pending;
  __shared__ bool arrived_last;
  const PendingLists pending_lists = {pending_pool, pending_page_lists, pending_pages, pending_offset};
  const ConvStates conv_states = {conv_pool, conv_page_lists, conv_pages, conv_offset};
  const SsmStates ssm_states = {ssm_pool, ssm_page_lists, ssm_pages, ssm_offset};
  const int warp = warp_index(), lane = lane_index();
  release_successor();

  for (int item = blockIdx.x;; item += gridDim.x) {
    const int row = item / HEADS, head = item % HEADS;
    const int key_head = head / GROUP, member = head % GROUP;
    const Route route = Route::of(routes, row, rows);
    const int first_token = route[FIRST_TOKEN], source = route[SOURCE], length = route[LENGTH];
    if (!length) break;

    auto own_channels = [&]() -> Channels {
      const int value = member * VALUE_DIM + 4 * lane;
      const bool has_value = 4 * lane < VALUE_DIM;
      const Wide qkv_start = Wide(first_token) * qkv_stride;
      if (warp == Z) return {z + Wide(first_token) * z_stride + key_head * Z_HEAD_STRIDE + value, z_stride, 0, has_value};
      if (warp == V) {
        const int first = 2 * KEY_HEADS * KEY_DIM + key_head * GROUP * VALUE_DIM + value;
        return {v + qkv_start + key_head * V_HEAD_STRIDE + value, qkv_stride, first, has_value};
      }
      const int first = (warp * KEY_HEADS + key_head) * KEY_DIM + 4 * lane;
      return {(warp == Q ? q : k) + qkv_start + key_head * QK_HEAD_STRIDE + 4 * lane, qkv_stride, first, 4 * lane < KEY_DIM};
    };
    const Channels channels = own_channels();
    const int b_index = key_head * BA_HEAD_STRIDE + member, a_index = b_index + A_OFFSET;

    if (source) fetch_pending(pending, pending_lists, source, head);
    State state;
    load_state(state, ssm_states, source, head);
    Convolution convolution = {};
    if (warp != Z && channels.exist) convolution.load(channels, conv_weight, conv_states, source);
    const float own_A_log = A_log[head], own_dt_bias = dt_bias[head];
    const uint2 own_norm_weight = load_four(norm_weight + 4 * lane % VALUE_DIM);
    if (HIDDEN && threadIdx.x < 2) prefetch(ba + (lane ? a_index : b_index) * HIDDEN, HIDDEN * sizeof(Element));

    await_predecessor();
    fetch_inputs(tokens, length, warp, channels);
    if (HIDDEN) {
#pragma unroll 1
      for (int t = 0; t < length; ++t)
        project_gates(tokens[t], stream + (first_token + t) * HIDDEN, stream_norm, ba + b_index * HIDDEN, ba + a_index * HIDDEN);
      __syncthreads();
    }
    if (warp == Z && lane < length) {
      const Element* own = ba + Wide(first_token + lane) * ba_stride;
      const float2 gates = HIDDEN ? projected_gates(tokens[lane], stream_eps) : float2{widen(own[b_index]), widen(own[a_index])};
      set_gates(tokens[lane], gates, own_A_log, own_dt_bias);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
#pragma unroll 1
    for (int t = 0; t < length && warp != Z; ++t) mix(tokens[t], warp, convolution, channels.exist);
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
      for (; done < end; ++done) recur(state, tokens[done]);
      if (!target || (appends && target == source)) continue;
      store_state(state, ssm_states, target, head);
      if (threadIdx.x == 0) *reinterpret_cast<float*>(pending_lists.locate(target, head * PENDING_FLOATS)) = 0;
    }
    if (threadIdx.x == 0) arrived_last = earlier == GROUP - 1;
    __syncthreads();

    if (appends) append_update(tokens[0], num_pending, pending_lists, source, head);
    // The warps take tokens from the last down, so that a row's only token goes to the warp without a conv state.
#pragma unroll 1
    for (int t = WARPS - 1 - warp; t < length; t += WARPS)
      write_output(tokens[t], own_norm_weight, norm_eps, out + (Wide(first_token + t) * HEADS + head) * VALUE_DIM);
    const bool saves = warp == V || (warp != Z && arrived_last);
#pragma unroll 1
    for (int segment = 0; segment < SEGMENTS && saves; ++segment) {
      const int end = route[ENDS + segment], target = route[TARGETS + segment];
      if (target && channels.exist) save_conv_state(channels, conv_states, source, target, end);
    }
    __syncthreads();
  }
  if (blockIdx.x == 0) await_predecessor();
}
