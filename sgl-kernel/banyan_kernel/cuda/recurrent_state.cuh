// A head's matrix in the registers of four warps, and its place in the pool. See states.py and gated_delta_net.py.
//
// A warp holds a quarter of the columns, and a lane 16 adjacent bytes of some rows. A lane's rows come in runs of four,
// and no run straddles two stretches of the pool.
//
// Macros: KEY_DIM, VALUE_DIM and STATE_FORMAT, and the pools' SSM_LANES, SSM_WIDTH, PENDING_LANES and PENDING_WIDTH.

constexpr int WARPS = 4;
constexpr int THREADS = 32 * WARPS;

enum StateFormat { FLOAT32, BFLOAT16, FLOAT16 };
constexpr int STATE_BYTES = STATE_FORMAT == FLOAT32 ? 4 : 2;
constexpr int COLUMNS = 16 / STATE_BYTES;
constexpr int LANES_ACROSS = VALUE_DIM / WARPS / COLUMNS;
constexpr int LANES_DOWN = 32 / LANES_ACROSS;
constexpr int RUNS = KEY_DIM / (4 * LANES_DOWN);
using State = float[RUNS][4][COLUMNS];

__device__ inline int lane_index() { return threadIdx.x % 32; }
__device__ inline int first_key(int run) { return (run * LANES_DOWN + lane_index() / LANES_ACROSS) * 4; }
__device__ inline int first_column() {
  return (threadIdx.x / 32 * LANES_ACROSS + threadIdx.x % LANES_ACROSS) * COLUMNS;
}

struct Four {
  float at[4];

  __device__ static Four of(float4 x) { return {x.x, x.y, x.z, x.w}; }
  __device__ static Four of(uint2 x) { return {widen(x.x), widen(x.x >> 16), widen(x.y), widen(x.y >> 16)}; }
  __device__ uint2 packed() const { return {pack(at[0], at[1]), pack(at[2], at[3])}; }
  __device__ float4 wide() const { return {at[0], at[1], at[2], at[3]}; }
  __device__ float squares() const { return at[0] * at[0] + at[1] * at[1] + at[2] * at[2] + at[3] * at[3]; }
};

// Starts a copy into shared memory.
template <int BYTES>
__device__ inline void fetch(void* to, const void* from) {
  if (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address_of(to)), "l"(from) : "memory");
  if (BYTES == 8)
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(address_of(to)), "l"(from) : "memory");
}
__device__ inline void await_fetches() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A PagedState, as in states.py.
template <int BYTES, int LANES, int WIDTH>
struct Paged {
  char* pool;
  const int* page_lists;
  int pages, offset;

  __device__ char* locate(int state, int element) const {
    unsigned flat = offset + element, stretch = flat / WIDTH;
    Wide page = __ldg(page_lists + state + stretch / LANES);
    return pool + ((Wide(stretch % LANES) * pages + page) * WIDTH + flat % WIDTH) * BYTES;
  }
};
using PendingLists = Paged<sizeof(float), PENDING_LANES, PENDING_WIDTH>;
using SsmStates = Paged<STATE_BYTES, SSM_LANES, SSM_WIDTH>;

// Where a head's matrix lies. Each lane looks up one run of rows for the whole warp.
struct Matrix {
  char* own_run;

  __device__ Matrix(const SsmStates& states, int id, int head)
      : own_run(states.locate(id, (head * KEY_DIM + 4 * lane_index() % KEY_DIM) * VALUE_DIM)) {}
  __device__ char* operator[](int run) const {
    const Wide start = __shfl_sync(~0u, reinterpret_cast<Wide>(own_run), first_key(run) / 4);
    return reinterpret_cast<char*>(start) + first_column() * STATE_BYTES;
  }
};

__device__ inline void load_columns(float (&columns)[COLUMNS], const char* from) {
  unsigned words[4];
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(from));
#pragma unroll
  for (int i = 0; i < COLUMNS; ++i) {
    if constexpr (STATE_FORMAT == FLOAT32) columns[i] = __uint_as_float(words[i]);
    if constexpr (STATE_FORMAT == BFLOAT16)
      columns[i] = __uint_as_float(i % 2 ? words[i / 2] & ~0xffffu : words[i / 2] << 16);
    if constexpr (STATE_FORMAT == FLOAT16)
      asm("cvt.f32.f16 %0, %1;" : "=f"(columns[i]) : "h"(Element(words[i / 2] >> i % 2 * 16)));
  }
}

__device__ inline void store_columns(const float (&columns)[COLUMNS], char* to) {
  unsigned words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float low = columns[i * COLUMNS / 4], high = columns[(i + 1) * COLUMNS / 4 - 1];
    if constexpr (STATE_FORMAT == FLOAT32) words[i] = __float_as_uint(low);
    if constexpr (STATE_FORMAT == BFLOAT16)
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words[i]) : "f"(high), "f"(low));
    if constexpr (STATE_FORMAT == FLOAT16)
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(words[i]) : "f"(high), "f"(low));
  }
  asm volatile("st.global.v4.b32 [%4], {%0, %1, %2, %3};"
               ::"r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(to));
}

__device__ inline void load_state(State& state, const Matrix& matrix) {
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    const char* from = matrix[run];
#pragma unroll
    for (int i = 0; i < 4; ++i) load_columns(state[run][i], from + i * VALUE_DIM * STATE_BYTES);
  }
}

__device__ inline void clear_state(State& state) {
#pragma unroll
  for (int i = 0; i < RUNS * 4 * COLUMNS; ++i) state[i / (4 * COLUMNS)][i / COLUMNS % 4][i % COLUMNS] = 0;
}

__device__ inline void store_state(const State& state, const Matrix& matrix) {
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    char* to = matrix[run];
#pragma unroll
    for (int i = 0; i < 4; ++i) store_columns(state[run][i], to + i * VALUE_DIM * STATE_BYTES);
  }
}

// One head's list, as in gated_delta_net.py.
constexpr int MAX_PENDING = 3;
struct alignas(16) Pending {
  float length, decays[MAX_PENDING];
  struct Update {
    float4 k[KEY_DIM / 4], written[VALUE_DIM / 4];
  } updates[MAX_PENDING];
};
constexpr int PENDING_FLOATS = sizeof(Pending) / 4;

// Where this thread's pieces of a head's list lie, 16 bytes each. Piece 0 of thread 0 is the length and the decays.
struct PendingPieces {
  static constexpr int COUNT = (PENDING_FLOATS + 4 * THREADS - 1) / (4 * THREADS);
  float4* at[COUNT];

  __device__ static int first_float(int piece) { return 4 * (piece * THREADS + threadIdx.x); }
  __device__ PendingPieces(const PendingLists& lists, int id, int head) {
#pragma unroll
    for (int piece = 0; piece < COUNT; ++piece) {
      const int i = min(first_float(piece), PENDING_FLOATS - 4);
      at[piece] = reinterpret_cast<float4*>(lists.locate(id, head * PENDING_FLOATS + i));
    }
  }
  __device__ void fetch_into(Pending& pending) const {
#pragma unroll
    for (int piece = 0; piece < COUNT; ++piece)
      if (first_float(piece) < PENDING_FLOATS) fetch<16>(&pending.length + first_float(piece), at[piece]);
  }
};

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

// Adds an update to a list that has `length` of them. k and `written` are in shared memory.
__device__ inline void append_update(
    const float4* k, const float4* written, float decay, int length, const PendingLists& lists, int id, int head) {
  const int header = head * PENDING_FLOATS;
  const int update = header + 1 + MAX_PENDING + length * (KEY_DIM + VALUE_DIM);
  const int i = 4 * threadIdx.x;
  if (i < KEY_DIM + VALUE_DIM)
    *reinterpret_cast<float4*>(lists.locate(id, update + i)) = i < KEY_DIM ? k[i / 4] : written[(i - KEY_DIM) / 4];
  if (threadIdx.x == THREADS / 2) {
    float* list = reinterpret_cast<float*>(lists.locate(id, header));
    list[0] = length + 1;
    list[1 + length] = decay;
  }
}

__device__ inline void clear_pending(const PendingLists& lists, int id, int head) {
  if (threadIdx.x == 0) *reinterpret_cast<float*>(lists.locate(id, head * PENDING_FLOATS)) = 0;
}
