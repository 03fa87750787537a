// The warps that feed paged_attention.cu: one draws jobs and copies their tiles, and three widen tiles of FP8.

// Each lane copies one line of one piece of a block.
constexpr int COPIED_KEY_LINES = FP8_CACHE ? (KEY_LINES + 1) / 2 : KEY_LINES;
constexpr int COPIED_VALUE_LINES = FP8_CACHE ? (VALUE_LINES + 1) / 2 : VALUE_LINES;
static_assert(KEYS / PIECE * COPIED_KEY_LINES <= 32, "a block takes more copies than a warp has lanes");

__device__ inline int own_line() { return threadIdx.x % 32 % COPIED_KEY_LINES; }
__device__ inline int own_piece() { return threadIdx.x % 32 / COPIED_KEY_LINES * PIECE; }  // its first key

// The page of this lane's piece, in the block that starts at key `first`.
__device__ inline int page_of(const int* pages, int first, int end) {
  const int key = first + own_piece();
  return own_piece() < KEYS && key < end ? pages[key / PAGE_SIZE] : 0;
}

__device__ inline Job clip(const Item& item, int kv_head, const int* positions) {
  int earliest = 1 << 30;
  int latest = 0;
  for (int token = threadIdx.x % 32; token < item.tokens; token += 32) {
    const int position = positions[item.first_token + token];
    earliest = min(earliest, position);
    latest = max(latest, position);
  }
  earliest = __reduce_min_sync(~0u, earliest) - (TREES ? 63 : 0);
  latest = __reduce_max_sync(~0u, latest);

  Job job = {item.first_token, item.tokens, kv_head, item.part};
  job.start = WINDOW ? max(item.start, (earliest - WINDOW + 1) / 64 * 64) : item.start;
  job.end = min(item.end, latest + 1);
  job.blocks = max(1, (job.end - job.start + KEYS - 1) / KEYS);
  job.seen_from = latest - WINDOW + 1;
  job.seen_until = min(job.end, earliest + 1);
  job.has_sink = item.start == 0;
  return job;
}

// Where a piece lies in a tensor map.
struct Box {
  int y, z;
};

// What lies past the end may be another request's NaN. The last piece is slid back so that it never gets there.
__device__ inline Box box_of(const Job& job, int first, int page) {
  const int key = first + own_piece();
  const int y = key < job.end ? key % PAGE_SIZE - max(0, key + PIECE - job.end) : -PIECE;
  return {y, LATENT ? page : page * KV_HEADS + job.kv_head};
}

template <unsigned SIZE>
__device__ inline void copy_tile(Ring<SIZE>& ring, unsigned turn, Address tile, const TensorMap& map, int lines,
                                 Box box, Wide policy) {
  ring.await_empty(turn);
  if (threadIdx.x % 32 == 0) ring.filling(turn).arrive_expecting(lines * SLAB_BYTES);
  __syncwarp();
  if (own_piece() < KEYS && own_line() < lines) {
    const Address to = tile + own_line() * SLAB_BYTES + own_piece() * LINE_BYTES;
    load_box(to, map, own_line() * LINE, box.y, box.z, ring.filling(turn), policy);
  }
}

// A unit is an item and a KV head. `sweep` adjacent items go through one head before the next, and so share it in L2.
__device__ inline void produce(Shared& shared, Address memory, const TensorMap& keys, const TensorMap& values,
                               const Work& work, int sweep, unsigned* counter) {
  const Item* const items = work.items + work.bounds[0];
  const int count = work.bounds[1] - work.bounds[0];
  const int units = count * KV_HEADS;
  unsigned turn = 0;
  int unit = blockIdx.x;
  for (unsigned letter = 0;; ++letter) {
    Job job = {};
    const int* pages = work.pages;
    int page = 0;
    if (unit < units) {
      const int sweep_start = unit / (sweep * KV_HEADS) * sweep;
      const int sweep_size = min(sweep, count - sweep_start);
      const int within = unit - sweep_start * KV_HEADS;
      const Item item = items[sweep_start + within % sweep_size];
      pages += (size_t)item.slot * work.pages_stride;
      // This is on its way together with the positions. The item's end is only an upper bound, and may pass the row's.
      if (!WINDOW) page = page_of(pages, item.start, min(item.end, work.pages_in_row * PAGE_SIZE));
      job = clip(item, within / sweep_size, work.positions);
      if (WINDOW) page = page_of(pages, job.start, job.end);
    }
    if (letter == 0) await_predecessor();  // the work list, the pages and the positions are older than it
    shared.send_job(letter, job);
    if (!job.tokens) return;

    const bool has_one_reader = job.tokens == 1 && (!LATENT || KV_HEADS == 1);
    const auto copy = [&](const TensorMap& map, int lines, Box box) {
      const Wide policy = has_one_reader ? READ_ONCE : READ_AGAIN;
      if constexpr (FP8_CACHE) {
        const Address tile = memory + FP8_TILES_AT + shared.fp8_tiles.index(turn) * FP8_TILE_BYTES;
        copy_tile(shared.fp8_tiles, turn, tile, map, lines, box, policy);
      } else {
        copy_tile(shared.tiles, turn, memory + shared.tiles.index(turn) * TILE_BYTES, map, lines, box, policy);
      }
      ++turn;
    };
    Box previous = {};
    for (int block = 0; block < job.blocks; ++block) {
      const int first = job.start + block * KEYS;
      const Box box = box_of(job, first, page);
      page = page_of(pages, first + KEYS, job.end);
      copy(keys, COPIED_KEY_LINES, box);
      if (!LATENT && block > 0) copy(values, COPIED_VALUE_LINES, previous);
      previous = box;
    }
    if (!LATENT) copy(values, COPIED_VALUE_LINES, previous);

    // Each unit is followed by one draw, so the last draw wraps the counter to 0 for the next launch.
    if (threadIdx.x % 32 == 0) unit = gridDim.x + atomicInc(counter, units - 1);
    unit = __shfl_sync(~0u, unit, 0);
  }
}

// Eight E4M3 numbers, as fp16.
__device__ inline uint4 widen_eight(unsigned low, unsigned high) {
  const auto widen_two = [](unsigned short codes) {
    unsigned pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
    return pair;
  };
  return {widen_two(low), widen_two(low >> 16), widen_two(high), widen_two(high >> 16)};
}

// A strip is one slab's worth of 32 keys. A lane takes one key of it, so that no two lanes meet in a bank.
constexpr int STRIPS = KEYS / 32 * KEY_LINES;

struct Strip {
  uint4 codes[4];

  // Where the first chunk of this lane's line lies in a tile. Chunk i lies at this xor 16 * i.
  __device__ static unsigned line_at(unsigned strip, unsigned slab) {
    const unsigned lane = threadIdx.x % 32;
    return slab * SLAB_BYTES + strip / KEY_LINES * 32 * LINE_BYTES + lane * LINE_BYTES + lane % 8 * 16;
  }

  __device__ void load(const char* fp8_tile, unsigned strip) {
    const unsigned slab = strip % KEY_LINES;
    const unsigned half_line = line_at(strip, slab / 2) ^ slab % 2 * 64;
#pragma unroll
    for (int i = 0; i < 4; ++i) codes[i] = *(const uint4*)(fp8_tile + (half_line ^ 16 * i));
  }

  __device__ void store(char* tile, unsigned strip) const {
    const unsigned line = line_at(strip, strip % KEY_LINES);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      *(uint4*)(tile + (line ^ 32 * i)) = widen_eight(codes[i].x, codes[i].y);
      *(uint4*)(tile + (line ^ (32 * i + 16))) = widen_eight(codes[i].z, codes[i].w);
    }
  }
};

// Widening is exact, and all sums stay in float32, so a long context loses nothing to FP8 products.
__device__ inline void widen_tiles(Shared& shared, char* memory, int warp) {
  unsigned turn = 0;
  unsigned strip = warp;  // it runs on from tile to tile, which deals the strips evenly
  for (unsigned letter = 0;; ++letter) {
    const Job job = shared.receive_job(letter);
    if (!job.tokens) return;
    for (int i = 0; i < job.blocks * TILES_IN_BLOCK; ++i, ++turn) {
      const char* const from = memory + FP8_TILES_AT + shared.fp8_tiles.index(turn) * FP8_TILE_BYTES;
      char* const to = memory + shared.tiles.index(turn) * TILE_BYTES;
      Strip held[2];  // the next strip is on its way while one is widened
      shared.fp8_tiles.await_full(turn);
      held[0].load(from, strip);
      shared.tiles.await_empty(turn);
#pragma unroll
      for (int step = 0; step * WIDENING_WARPS < STRIPS; ++step) {
        const bool always_has_strip = (step + 1) * WIDENING_WARPS <= STRIPS;
        if (!always_has_strip && strip >= STRIPS) continue;
        if (strip + WIDENING_WARPS < STRIPS) held[(step + 1) % 2].load(from, strip + WIDENING_WARPS);
        held[step % 2].store(to, strip);
        strip += WIDENING_WARPS;
      }
      strip -= STRIPS;
      show_to_tensor_cores();
      __syncwarp();
      shared.tiles.publish(turn);
      shared.fp8_tiles.release(turn);
    }
  }
}
