// What the warps of paged_attention.cu agree on: the sizes of its tiles, a job, and the barriers between them.
//
// paged_attention.py sets the macros. HEAD_DIM is the width of a query and a key, and VALUE_DIM that of a value. With
// LATENT (MLA), the cache has one head, a value is the start of its key, and KV_HEADS counts bundles of query heads.

constexpr int HEADS = KV_HEADS * GROUP;
constexpr int KEY_LINES = HEAD_DIM / LINE;
constexpr int VALUE_LINES = VALUE_DIM / LINE;

// A warpgroup's registers hold 64 rows of up to 256 results. Two warpgroups take different rows, or for wider values
// different halves of the same rows. Then the first leads: it computes the weights, and hands them to the second.
constexpr bool HALVED = VALUE_DIM > 256;
constexpr int ROWS = HALVED ? 64 : 128;  // (token, head) pairs in a job
constexpr int OWN_LINES = HALVED ? VALUE_LINES / 2 : VALUE_LINES;
constexpr int RESULTS = OWN_LINES * LINE / 2;  // in one thread
constexpr int SCORES = KEYS / 2;               // in one thread, for one block of keys

// A tile is a block of keys or values, as slabs of 64 columns each. The queries lie in slabs too.
constexpr int SLAB_BYTES = KEYS * LINE_BYTES;
constexpr int TILE_BYTES = KEY_LINES * SLAB_BYTES;
constexpr int QUERY_SLAB_BYTES = ROWS * LINE_BYTES;
constexpr int PIECE = PAGE_SIZE < 64 && PAGE_SIZE < KEYS ? PAGE_SIZE : KEYS < 64 ? KEYS : 64;  // keys in one copy
constexpr int TILES_IN_BLOCK = LATENT ? 1 : 2;

// An FP8 tile arrives in a ring of its own, and is widened from there into the ring that the tensor cores read.
constexpr bool FP8_CACHE = FP8_BUFFERS > 0;
constexpr int FP8_TILE_BYTES = (KEY_LINES + 1) / 2 * SLAB_BYTES;
constexpr int WIDENING_WARPS = 3;
constexpr int CONSUMER_WARPS = 8;

// Where things lie in dynamic shared memory.
constexpr int FP8_TILES_AT = BUFFERS * TILE_BYTES;
constexpr int QUERIES_AT = FP8_TILES_AT + FP8_BUFFERS * FP8_TILE_BYTES;
constexpr int HANDOVER_AT = QUERIES_AT + KEY_LINES * QUERY_SLAB_BYTES;

struct Item {
  int first_token, tokens, slot, start, end, part;
};

// An item for one KV head, clipped by its tokens' true positions.
struct Job {
  int first_token;
  int tokens;  // none means that the work is done
  int kv_head;
  int part;
  int start, end;
  int blocks;
  int seen_from, seen_until;  // every row sees these keys, so a block among them needs no mask
  int has_sink;               // of a token's items, exactly one starts at key 0
};

struct Work {
  const int* bounds;  // the items to run are bounds[0]:bounds[1]
  const Item* items;
  const int* part_starts;
  const int* positions;
  const Wide* skips;  // with TREES
  const int* pages;
  int pages_stride;
  int pages_in_row;
};

struct Shared {
  // Tiles come in the order of their use: a block's keys are ahead of the values of the block before it.
  Ring<BUFFERS> tiles;
  Ring<FP8_CACHE ? FP8_BUFFERS : 1> fp8_tiles;
  Ring<1> handover;
  Ring<2> mail;
  Job jobs[2];

  __device__ void init() {
    tiles.init(CONSUMER_WARPS, FP8_CACHE ? WIDENING_WARPS : 1);
    if (FP8_CACHE) fp8_tiles.init(WIDENING_WARPS);
    if (HALVED) handover.init(4, 4);
    mail.init(CONSUMER_WARPS + (FP8_CACHE ? WIDENING_WARPS : 0));
  }

  __device__ void send_job(unsigned letter, const Job& job) {
    mail.await_empty(letter);
    if (threadIdx.x % 32 == 0) jobs[letter % 2] = job;
    mail.publish(letter);
  }

  __device__ Job receive_job(unsigned letter) {
    mail.await_full(letter);
    const Job job = jobs[letter % 2];
    __syncwarp();
    mail.release(letter);
    return job;
  }
};
