// A consumer warpgroup's pass over a job's blocks of keys.

// With HALVED, each leading thread hands its weights and two factors to the thread that has the same rows.
struct Handover {
  uint4 weights[SCORES / 8][128];
  float2 factors[128];
};

// A warp's view of the rings. It lasts from job to job.
struct Consumer {
  Shared& shared;
  char* memory;
  unsigned next_tile = 0;
  unsigned next_handover = 0;

  __device__ Address await_tile(unsigned turn) {
    shared.tiles.await_full(turn);
    return address_of(memory) + shared.tiles.index(turn) * TILE_BYTES;
  }

  __device__ void skip_tile() {
    shared.tiles.await_full(next_tile);
    shared.tiles.release(next_tile++);
  }

  __device__ void write_handover(const unsigned (&weights)[SCORES / 2], const float (&factors)[2]) {
    Handover& handover = *(Handover*)(memory + HANDOVER_AT);
    shared.handover.await_empty(next_handover);
#pragma unroll
    for (int i = 0; i < SCORES / 8; ++i) {
      const unsigned* const four = weights + 4 * i;
      handover.weights[i][threadIdx.x % 128] = {four[0], four[1], four[2], four[3]};
    }
    handover.factors[threadIdx.x % 128] = {factors[0], factors[1]};
    __syncwarp();
  }

  __device__ void publish_handover() { shared.handover.publish(next_handover++); }

  __device__ void read_handover(unsigned (&weights)[SCORES / 2], float (&factors)[2]) {
    const Handover& handover = *(const Handover*)(memory + HANDOVER_AT);
    shared.handover.await_full(next_handover);
#pragma unroll
    for (int i = 0; i < SCORES / 8; ++i) {
      const uint4 four = handover.weights[i][threadIdx.x % 128];
      weights[4 * i] = four.x;
      weights[4 * i + 1] = four.y;
      weights[4 * i + 2] = four.z;
      weights[4 * i + 3] = four.w;
    }
    const float2 both = handover.factors[threadIdx.x % 128];
    factors[0] = both.x;
    factors[1] = both.y;
    __syncwarp();
    shared.handover.release(next_handover++);
  }
};

// Adds the job's blocks into `result`. A block's softmax runs while the block before is multiplied by its values.
__device__ inline void scan(Consumer& consumer, const Job& job, Address queries, const Place (&places)[2],
                            Scaling scaling, Softmax& softmax, float (&result)[RESULTS]) {
  Ring<BUFFERS>& ring = consumer.shared.tiles;
  float scores[SCORES];
  unsigned weights[SCORES / 2];
  unsigned key_turn, value_turn;

  const auto start_keys = [&] {
    key_turn = consumer.next_tile++;
    start_scores(scores, queries, consumer.await_tile(key_turn));
  };
  const auto start_values = [&](unsigned turn_of_their_keys) {
    value_turn = LATENT ? turn_of_their_keys : consumer.next_tile++;
    start_results(result, weights, consumer.await_tile(value_turn));
  };
  const auto fold = [&](int first) {
    pin(scores);
    if (!LATENT) ring.release(key_turn);
    if (CAPPED) apply_cap(scores, scaling);
    if ((WINDOW && first < job.seen_from) || first + KEYS > job.seen_until) apply_mask(scores, job, first, places);
    softmax.fold(scores, CAPPED ? 1 : scaling.scale);
    pin(scores);
  };
  const auto finish_values = [&] {
    finish_products<0>();
    pin(result);
    ring.release(value_turn);
  };
  const auto keep_weights = [&] {
#pragma unroll
    for (int i = 0; i < SCORES / 2; ++i) weights[i] = pack_operands(scores[2 * i], scores[2 * i + 1]);
    if (HALVED) consumer.write_handover(weights, softmax.fade);
  };

  start_keys();
  finish_products<0>();
  fold(job.start);
  keep_weights();
#pragma unroll 1
  for (int block = 1; block < job.blocks; ++block) {
    const unsigned previous_key_turn = key_turn;
    start_keys();
    start_values(previous_key_turn);
    finish_products<1>();
    if (HALVED) consumer.publish_handover();  // the follower's product then runs during the fold
    fold(job.start + block * KEYS);
    // This passes at once, but is a branch. Without one, the compiler would move the next wait above the fold.
    ring.await_full(value_turn);
    finish_values();
    keep_weights();
    apply_fade(result, softmax.fade);
  }
  if (HALVED) consumer.publish_handover();
  start_values(key_turn);
  finish_values();
}

// With HALVED: adds the second half of the job's values into `result`, under the leader's weights.
__device__ inline void follow(Consumer& consumer, const Job& job, float (&result)[RESULTS]) {
  if (!LATENT) consumer.skip_tile();
#pragma unroll 1
  for (int block = 0; block < job.blocks; ++block) {
    if (!LATENT && block + 1 < job.blocks) consumer.skip_tile();
    const unsigned turn = consumer.next_tile++;
    const Address values = consumer.await_tile(turn) + OWN_LINES * SLAB_BYTES;
    unsigned weights[SCORES / 2];
    float fade[2];
    consumer.read_handover(weights, fade);
    apply_fade(result, fade);
    start_results(result, weights, values);
    finish_products<0>();
    pin(result);
    consumer.shared.tiles.release(turn);
  }
}
