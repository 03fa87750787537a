// Attention over the wide items of a work list. q and out are [tokens, KV_HEADS * GROUP, HEAD_DIM].
//
// One block stays on each multiprocessor and takes (item, KV head) pairs from a shared counter, longest first. So items
// that tensor cores bound (a shared prefix, a prompt) run beside those that memory bounds (a row's own keys). A producer
// warp runs ahead across items and keeps a ring of key and value blocks full. Two consumer warpgroups take 64 (token,
// head) rows each.

#include "hopper.cuh"

constexpr int KEYS = 128;                              // in a block
constexpr int PIECE = PAGE_SIZE < 64 ? PAGE_SIZE : 64;  // keys in one copy
constexpr int HALVES = HEAD_DIM / LINE, HEADS = KV_HEADS * GROUP;
constexpr int HALF_BYTES = 128 * LINE_BYTES, TILE_BYTES = HALVES * HALF_BYTES;  // a tile is [HALVES][128 lines]
constexpr int CHUNKS = HEAD_DIM / 8;                                            // of 16 bytes, in a head
constexpr float NOTHING = -1e30f;  // the peak score of a row that has seen no key: finite, so that differences are

struct Item { int first_token, tokens, slot, start, end, part; };

// An item, clipped by its tokens' true positions. No tokens means that the work is done.
struct Job { int first_token, tokens, kv_head, part, start, end, blocks, clear; };  // all rows see keys before `clear`

struct Shared {
  Ring<BUFFERS> tiles;  // keys and values by turns
  Ring<2> mail;
  Job jobs[2];
};

struct Work {
  const Item* items;
  const int *bounds, *part_starts, *positions, *pages;
  const Wide* skips;  // with TREES
  int pages_stride, pages_in_row;
};

// Where a row's token lies among the keys. Bit d of `skips` hides the key d places before it.
struct Place { int position; Wide skips; };

__device__ inline float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// `sweep` adjacent items go through one KV head before the next, which keeps a long prompt's keys in L2.
__device__ inline void produce(Shared& shared, Address tiles, const TensorMap& keys, const TensorMap& values, Work work,
                               int sweep, unsigned* counter) {
  const int lane = threadIdx.x % 32, count = work.bounds[1], units = count * KV_HEADS;
  const int piece = lane / HALVES * PIECE;  // each lane copies one half of one piece
  unsigned turn = 0;
  for (int unit = blockIdx.x, letter = 0;; ++letter) {
    Job job = {};
    const int* pages = work.pages;
    int page = 0;
    const auto page_of = [&](int key, int end) { return piece < KEYS && key < end ? pages[key / PAGE_SIZE] : 0; };
    if (unit < units) {
      const int base = unit / (sweep * KV_HEADS) * sweep, size = min(sweep, count - base), rest = unit - base * KV_HEADS;
      const Item item = work.items[base + rest % size];
      pages += (size_t)item.slot * work.pages_stride;
      // This is on its way together with the positions. The item's end is only an upper bound, and may pass the row's.
      if (!WINDOW) page = page_of(item.start + piece, min(item.end, work.pages_in_row * PAGE_SIZE));
      int earliest = 1 << 30, latest = 0;
      for (int token = lane; token < item.tokens; token += 32) {
        const int position = work.positions[item.first_token + token];
        earliest = min(earliest, position), latest = max(latest, position);
      }
      earliest = __reduce_min_sync(~0u, earliest) - (TREES ? 63 : 0), latest = __reduce_max_sync(~0u, latest);
      const int start = WINDOW ? max(item.start, (earliest - WINDOW + 1) / 64 * 64) : item.start;
      const int end = min(item.end, latest + 1), blocks = max(1, (end - start + KEYS - 1) / KEYS);
      job = {item.first_token, item.tokens, rest / size, item.part, start, end, blocks, min(end, earliest + 1)};
      if (WINDOW) page = page_of(start + piece, end);
    }
    if (letter == 0) await_predecessor();  // the work list, the pages and the positions are older than it
    shared.mail.await_empty(letter);
    if (lane == 0) shared.jobs[letter % 2] = job, shared.mail.filling(letter).arrive();
    if (!job.tokens) return;

    const Wide policy = job.tokens == 1 ? READ_ONCE : READ_AGAIN;
    for (int block = 0, key = job.start + piece; block < job.blocks; ++block, key += KEYS) {
      // What lies past the end may be another request's NaN. The last piece is slid back so that it never gets there.
      const int y = key < job.end ? key % PAGE_SIZE - max(0, key + PIECE - job.end) : -PIECE;
      const int z = page * KV_HEADS + job.kv_head;
      page = page_of(key + KEYS, job.end);
#pragma unroll
      for (int kind = 0; kind < 2; ++kind, ++turn) {
        shared.tiles.await_empty(turn);
        if (lane == 0) shared.tiles.filling(turn).arrive_expecting(TILE_BYTES);
        __syncwarp();
        const Address to = tiles + turn % BUFFERS * TILE_BYTES + lane % HALVES * HALF_BYTES + piece * LINE_BYTES;
        if (piece < KEYS) load_box(to, kind ? values : keys, lane % HALVES * LINE, y, z, shared.tiles.filling(turn), policy);
      }
    }
    // Each unit is followed by one draw, so the last draw wraps the counter to 0 for the next launch.
    if (lane == 0) unit = gridDim.x + atomicInc(counter, units - 1);
    unit = __shfl_sync(~0u, unit, 0);
  }
}

// A thread's share of two rows of a running softmax, in base 2.
struct Softmax {
  float peak[2] = {NOTHING, NOTHING}, mass[2] = {}, fade[2];

  // Hides the scores that the rows at `places` may not see, in the block that starts at key `first`.
  __device__ static void mask(float (&scores)[64], const Job& job, int first, const Place (&places)[2]) {
    const int present = max(0, min(KEYS, job.end - first)), slid = present / PIECE * PIECE;
    const int slide = PIECE - present % PIECE;
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      const int column = column_of(i), position = places[i / 2 % 2].position - first;
      const int key = column < slid ? column : column < slid + slide ? KEYS : column - slide;
      const Wide skips = TREES ? places[i / 2 % 2].skips : 0;
      const bool skipped = position - key < 64 && skips >> ((position - key) & 63) & 1;
      const bool too_old = WINDOW && key <= position - __popcll(skips) - WINDOW;
      if (key > min(position, present - 1) || skipped || too_old) scores[i] = __int_as_float(0xff800000);
    }
  }

  // Turns scores into weights. What was summed before has to be multiplied by `fade`.
  __device__ void fold(float (&scores)[64], float scale) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float best = scores[2 * row], sum = 0;
#pragma unroll
      for (int i = 1; i < 32; ++i) best = fmaxf(best, scores[i / 2 * 4 + 2 * row + i % 2]);
      best = fmaxf(best, __shfl_xor_sync(~0u, best, 1));
      best = fmaxf(peak[row], fmaxf(best, __shfl_xor_sync(~0u, best, 2)) * scale);
      fade[row] = exp2_fast(peak[row] - best), peak[row] = best;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        float& score = scores[i / 2 * 4 + 2 * row + i % 2];
        sum += score = exp2_fast(fmaf(score, scale, -best));
      }
      mass[row] = mass[row] * fade[row] + sum;
    }
  }
};

// Adds the job's blocks into `result`. A block's softmax runs while the block before is multiplied by its values.
__device__ inline void scan(Ring<BUFFERS>& ring, Address tiles, Address query, const Job& job, unsigned turn,
                            const Place (&places)[2], float scale, Softmax& softmax, float (&result)[HALVES][32]) {
  float scores[64];
  unsigned weights[32];
  const auto start_scores = [&] {
    ring.await_full(turn);
    begin_products();
#pragma unroll
    for (int half = 0; half < HALVES; ++half)
      multiply_lines(scores, query + half * HALF_BYTES, tiles + turn % BUFFERS * TILE_BYTES + half * HALF_BYTES, half);
    end_batch();
  };
  const auto start_values = [&] {
    ring.await_full(turn - 1);
    begin_products();
#pragma unroll
    for (int i = 0; i < 8 * HALVES; ++i) {
      const Address lines = tiles + (turn - 1) % BUFFERS * TILE_BYTES + i % HALVES * HALF_BYTES + i / HALVES * 16 * LINE_BYTES;
      multiply_registers(result[i % HALVES], weights + i / HALVES * 4, lines);
    }
    end_batch();
  };
  const auto fold = [&](int first) {
    pin(scores);
    ring.release(turn);
    if (WINDOW || first + KEYS > job.clear) Softmax::mask(scores, job, first, places);
    softmax.fold(scores, scale);
    pin(scores);
  };
  const auto finish_values = [&] {
    finish_products<0>();
#pragma unroll
    for (int half = 0; half < HALVES; ++half) pin(result[half]);
    ring.release(turn - 1);
  };
  const auto keep_weights = [&] {
#pragma unroll
    for (int i = 0; i < 32; ++i) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
    turn += 2;
  };

  start_scores();
  finish_products<0>();
  fold(job.start);
  keep_weights();
#pragma unroll 1
  for (int block = 1; block < job.blocks; ++block) {
    start_scores();
    start_values();
    finish_products<1>();
    fold(job.start + block * KEYS);
    ring.await_full(turn - 1);  // passes at once, but is a branch: the compiler would move the next wait above the fold
    finish_values();
    keep_weights();
#pragma unroll
    for (int i = 0; i < 32 * HALVES; ++i) result[i / 32][i % 32] *= softmax.fade[i / 2 % 2];
#pragma unroll
    for (int half = 0; half < HALVES; ++half) pin(result[half]);
  }
  start_values();
  finish_values();
}

// A warp's 16 lines of `staging` hold its queries, and then its results on their way to whole rows of memory.
__device__ inline void consume(Shared& shared, Address tiles, char* staging, Work work, const Element* q, Element* out,
                               Element* partials, float* log_sums, float scale) {
  const int warp = warp_index() - 4, group = warp / 4, lane = threadIdx.x % 32;
  const auto staged = [&](int row, int chunk) {
    return staging + chunk / 8 * HALF_BYTES + (warp * 16 + row) * LINE_BYTES + (chunk % 8 ^ row % 8) * 16;
  };
  await_predecessor();
  unsigned turn = 0;
  for (int letter = 0;; ++letter) {
    shared.mail.await_full(letter);
    const Job job = shared.jobs[letter % 2];
    __syncwarp();
    shared.mail.release(letter);
    if (!job.tokens) return;
    const int rows = job.tokens * GROUP - warp * 16;  // of this warp and those after it
    if (job.tokens * GROUP <= group * 64) {
      for (int i = 0; i < 2 * job.blocks; ++i, ++turn) shared.tiles.await_full(turn), shared.tiles.release(turn);
      continue;
    }

    // Lane r looks up row r for the warp.
    const int own = warp * 16 + lane % 16, token = job.first_token + min(own / GROUP, job.tokens - 1);
    const int head = job.kv_head * GROUP + own % GROUP, source = token * HEADS + head;
    const Place mine = {work.positions[token], TREES ? work.skips[token] : 0};
    const int target = job.part < 0 ? source : (work.part_starts[token] + job.part) * HEADS + head;
#pragma unroll
    for (int i = 0; i < CHUNKS / 2; ++i) {
      const int row = (i * 32 + lane) / CHUNKS, chunk = lane % CHUNKS;
      const Element* const from = q + (size_t)__shfl_sync(~0u, source, row) * HEAD_DIM + chunk * 8;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   ::"r"(address_of(staged(row, chunk))), "l"(from), "r"(row < rows ? 16 : 0) : "memory");
    }
    const auto place_of = [&](int row) { return Place{__shfl_sync(~0u, mine.position, row), __shfl_sync(~0u, mine.skips, row)}; };
    const Place places[2] = {place_of(lane / 4), place_of(lane / 4 + 8)};
    asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory");
    asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory");

    Softmax softmax;
    float result[HALVES][32] = {};
    const Address query = address_of(staging) + group * 64 * LINE_BYTES;
    scan(shared.tiles, tiles, query, job, turn, places, scale, softmax, result);
    turn += 2 * job.blocks;
    if (rows <= 0) continue;

#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = lane / 4 + 8 * lower, at = __shfl_sync(~0u, target, row);
      float mass = softmax.mass[lower];
      mass += __shfl_xor_sync(~0u, mass, 1);
      mass = fmaxf(mass + __shfl_xor_sync(~0u, mass, 2), 1e-30f);
      if (job.part >= 0 && row < rows && lane % 4 == 0) log_sums[at] = softmax.peak[lower] + __log2f(mass);
      const float share = __fdividef(1, mass);
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        const float* const pair = &result[chunk / 8][chunk % 8 * 4 + 2 * lower];
        ((unsigned*)staged(row, chunk))[lane % 4] = pack(pair[0] * share, pair[1] * share);
      }
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < CHUNKS / 2; ++i) {
      const int row = (i * 32 + lane) / CHUNKS, chunk = lane % CHUNKS;
      Element* const to = (job.part < 0 ? out : partials) + (size_t)__shfl_sync(~0u, target, row) * HEAD_DIM + chunk * 8;
      if (row < rows) *(uint4*)to = *(const uint4*)staged(row, chunk);
    }
  }
}

extern "C" __global__ void __launch_bounds__(384, 1)
    paged_attention(const __grid_constant__ TensorMap keys, const __grid_constant__ TensorMap values, const Element* q,
                    Element* out, Element* partials, float* log_sums, const int* bounds, const Item* items,
                    const int* part_starts, const int* positions, const Wide* skips, const int* pages,
                    int pages_stride, int pages_in_row, int sweep, unsigned* counter, float scale) {
  extern __shared__ __align__(1024) char buffers[];  // the ring, then the staging tile
  __shared__ Shared shared;
  if (threadIdx.x == 0) shared.tiles.init(8), shared.mail.init(8);
  __syncthreads();
  release_successor();
  const Work work = {items, bounds, part_starts, positions, pages, skips, pages_stride, pages_in_row};
  const int warp = warp_index();
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (warp == 0) produce(shared, address_of(buffers), keys, values, work, sweep, counter);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    consume(shared, address_of(buffers), buffers + BUFFERS * TILE_BYTES, work, q, out, partials, log_sums, scale);
  }
}
