// Attention over the items of a work list. q is [tokens, HEADS, HEAD_DIM], and out [tokens, HEADS, VALUE_DIM].
//
// One block stays on each multiprocessor and takes (item, KV head) pairs from a shared counter, longest first. So items
// that tensor cores bound (a shared prefix, a prompt) run beside those that memory bounds (a row's own keys). A
// producer warp runs ahead across items and keeps a ring of key and value tiles full. Two consumer warpgroups multiply
// them with the item's (token, head) rows.

#include "hopper.cuh"

#include "attention_layout.cuh"

#include "attention_loader.cuh"
#include "attention_products.cuh"
#include "attention_softmax.cuh"

#include "attention_scan.cuh"

struct Tensors {
  const Element* q;
  const Element* sinks;  // [HEADS], or null
  const Element* gates;  // shaped like out, which they multiply, or null
  Element* out;
  Element* partials;  // [parts, HEADS, VALUE_DIM]
  float* log_sums;    // [parts, HEADS], in base 2
};

// A warp's 16 rows of a job. Their lines of shared memory hold the queries, and then the results on their way out.
struct WarpRows {
  char* lines;
  int count;  // of this warp's real rows and those after them

  // Lane r has these for row r.
  int head;
  int source;  // its index in q
  int target;  // its index in out or in partials
  Place place;

  __device__ WarpRows(const Job& job, const Work& work, char* lines, int first_row) : lines(lines) {
    count = job.tokens * GROUP - first_row;
    const int row = first_row + threadIdx.x % 16;
    const int token = job.first_token + min(row / GROUP, job.tokens - 1);
    head = job.kv_head * GROUP + row % GROUP;
    source = token * HEADS + head;
    target = job.part < 0 ? source : (work.part_starts[token] + job.part) * HEADS + head;
    place = {work.positions[token], TREES ? work.skips[token] : 0};
  }

  __device__ char* chunk_at(int row, int slab, int chunk) const {
    return lines + slab * QUERY_SLAB_BYTES + row * LINE_BYTES + (chunk ^ row % 8) * 16;
  }

  // Which row a lane holds the upper or the lower half of its sums for.
  __device__ static int summed_row(int lower) { return threadIdx.x % 32 / 4 + 8 * lower; }

  // Eight lanes move a line, so a warp moves a slab's 16 lines in four steps.
  __device__ static int moved_row(int step) { return 4 * step + threadIdx.x % 32 / 8; }

  __device__ void load_queries(const Element* q, int first_slab, int end_slab) const {
    const int chunk = threadIdx.x % 8;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int row = moved_row(step);
      const Element* const from = q + (size_t)__shfl_sync(~0u, source, row) * HEAD_DIM + chunk * 8;
#pragma unroll
      for (int slab = first_slab; slab < end_slab; ++slab) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     ::"r"(address_of(chunk_at(row, slab, chunk))), "l"(from + slab * LINE), "r"(row < count ? 16 : 0)
                     : "memory");
      }
    }
  }

  // Waits until all warps that multiply the same queries have loaded theirs.
  __device__ void await_queries(int first_slab, int end_slab, int warpgroup) const {
    asm volatile("cp.async.wait_all;" ::: "memory");
    if (CONVERTS_QUERIES) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
#pragma unroll
        for (int slab = first_slab; slab < end_slab; ++slab) {
          uint4* const chunk = (uint4*)chunk_at(moved_row(step), slab, threadIdx.x % 8);
          const uint4 old = *chunk;
          *chunk = {bf16_pair_to_fp16(old.x), bf16_pair_to_fp16(old.y),
                    bf16_pair_to_fp16(old.z), bf16_pair_to_fp16(old.w)};
        }
      }
    }
    show_to_tensor_cores();
    asm volatile("bar.sync %0, %1;" ::"r"(HALVED ? 1 : 1 + warpgroup), "n"(HALVED ? 256 : 128) : "memory");
  }

  __device__ void stage_results(const float (&result)[RESULTS], const float (&shares)[2], int first_slab) const {
#pragma unroll
    for (int i = 0; i < RESULTS; i += 2) {
      const int lower = i / 2 % 2;
      unsigned* const chunk = (unsigned*)chunk_at(summed_row(lower), first_slab + i / 32, i / 4 % 8);
      chunk[threadIdx.x % 4] = pack(result[i] * shares[lower], result[i + 1] * shares[lower]);
    }
    __syncwarp();
  }

  // A gate multiplies each partial result, which comes to the same as multiplying their merge.
  __device__ void store_results(Element* to, const Element* gates, int first_slab) const {
    const int chunk = threadIdx.x % 8;
    const int column = first_slab * LINE + chunk * 8;
    uint4 results[4][OWN_LINES];
#pragma unroll
    for (int step = 0; step < 4; ++step) {
#pragma unroll
      for (int slab = 0; slab < OWN_LINES; ++slab) {
        results[step][slab] = *(const uint4*)chunk_at(moved_row(step), first_slab + slab, chunk);
      }
    }
    if (gates) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const Element* const own = gates + (size_t)__shfl_sync(~0u, source, moved_row(step)) * VALUE_DIM + column;
#pragma unroll
        for (int slab = 0; slab < OWN_LINES; ++slab) {
          multiply_eight(results[step][slab], *(const uint4*)(own + slab * LINE));
        }
      }
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      Element* const own = to + (size_t)__shfl_sync(~0u, target, moved_row(step)) * VALUE_DIM + column;
#pragma unroll
      for (int slab = 0; slab < OWN_LINES; ++slab) {
        if (moved_row(step) < count) *(uint4*)(own + slab * LINE) = results[step][slab];
      }
    }
    __syncwarp();
  }

  __device__ static void multiply_eight(uint4& elements, uint4 factors) {
    asm("mul." ELEMENT "x2 %0, %0, %4; mul." ELEMENT "x2 %1, %1, %5;"
        "mul." ELEMENT "x2 %2, %2, %6; mul." ELEMENT "x2 %3, %3, %7;"
        : "+r"(elements.x), "+r"(elements.y), "+r"(elements.z), "+r"(elements.w)
        : "r"(factors.x), "r"(factors.y), "r"(factors.z), "r"(factors.w));
  }
};

// With HALVED, the follower loads the slabs of the queries that its results will overwrite, and all after them.
__device__ inline void lead_job(Consumer& consumer, const Job& job, const WarpRows& rows, int warpgroup,
                                const Tensors& tensors, Scaling scaling) {
  constexpr int END_SLAB = HALVED ? OWN_LINES : KEY_LINES;
  rows.load_queries(tensors.q, 0, END_SLAB);
  Softmax softmax;
  Place places[2];
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int row = rows.summed_row(lower);
    places[lower] = {__shfl_sync(~0u, rows.place.position, row), __shfl_sync(~0u, rows.place.skips, row)};
    const int head = __shfl_sync(~0u, rows.head, row);
    if (tensors.sinks && job.has_sink) softmax.start_with_sink(lower, widen(tensors.sinks[head]));
  }
  rows.await_queries(0, END_SLAB, warpgroup);

  float result[RESULTS] = {};
  const Address queries = address_of(consumer.memory) + QUERIES_AT + warpgroup * 64 * LINE_BYTES;
  scan(consumer, job, queries, places, scaling, softmax, result);

  float shares[2];
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int row = rows.summed_row(lower);
    const int target = __shfl_sync(~0u, rows.target, row);
    const float mass = softmax.whole_mass(lower);
    shares[lower] = __fdividef(1, mass);
    if (job.part >= 0 && row < rows.count && threadIdx.x % 4 == 0) {
      tensors.log_sums[target] = softmax.peak[lower] + __log2f(mass);
    }
  }
  if (HALVED) {
    consumer.write_handover({}, shares);
    consumer.publish_handover();
  }
  if (rows.count <= 0) return;
  rows.stage_results(result, shares, 0);
  rows.store_results(job.part < 0 ? tensors.out : tensors.partials, tensors.gates, 0);
}

__device__ inline void follow_job(Consumer& consumer, const Job& job, const WarpRows& rows, const Tensors& tensors) {
  rows.load_queries(tensors.q, OWN_LINES, KEY_LINES);
  rows.await_queries(OWN_LINES, KEY_LINES, 1);
  float result[RESULTS] = {};
  follow(consumer, job, result);

  unsigned no_weights[SCORES / 2];
  float shares[2];
  consumer.read_handover(no_weights, shares);
  if (rows.count <= 0) return;
  rows.stage_results(result, shares, OWN_LINES);
  rows.store_results(job.part < 0 ? tensors.out : tensors.partials, tensors.gates, OWN_LINES);
}

__device__ inline void consume(Consumer consumer, int warp, const Work& work, const Tensors& tensors, Scaling scaling) {
  const int warpgroup = warp / 4;
  await_predecessor();
  for (unsigned letter = 0;; ++letter) {
    const Job job = consumer.shared.receive_job(letter);
    if (!job.tokens) return;
    // The warpgroups take jobs that need only one of them by turns, so one's start overlaps the other's end.
    const bool needs_one = !HALVED && job.tokens * GROUP <= 64;
    if (needs_one && letter % 2 != warpgroup) {
      for (int i = 0; i < job.blocks * TILES_IN_BLOCK; ++i) consumer.skip_tile();
      continue;
    }
    const int own_row = warp * 16 % ROWS;
    char* const lines = consumer.memory + QUERIES_AT + own_row * LINE_BYTES;
    const WarpRows rows(job, work, lines, needs_one ? own_row % 64 : own_row);
    if (HALVED && warpgroup == 1) {
      follow_job(consumer, job, rows, tensors);
    } else {
      lead_job(consumer, job, rows, warpgroup, tensors, scaling);
    }
  }
}

extern "C" __global__ void __launch_bounds__(384, 1)
    paged_attention(const __grid_constant__ TensorMap keys, const __grid_constant__ TensorMap values, const Element* q,
                    const Element* sinks, const Element* gates, Element* out, Element* partials, float* log_sums,
                    const int* bounds, const Item* items, const int* part_starts, const int* positions,
                    const Wide* skips, const int* pages, int pages_stride, int pages_in_row, int sweep,
                    unsigned* counter, float scale, float cap) {
  extern __shared__ __align__(1024) char memory[];
  __shared__ Shared shared;
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  release_successor();
  const Work work = {bounds, items, part_starts, positions, skips, pages, pages_stride, pages_in_row};
  const int warp = warp_index();
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (warp == 0) {
      produce(shared, address_of(memory), keys, values, work, sweep, counter);
    } else if (FP8_CACHE) {
      widen_tiles(shared, memory, warp - 1);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    const Tensors tensors = {q, sinks, gates, out, partials, log_sums};
    consume({shared, memory}, warp - 4, work, tensors, {scale * LOG2_E, cap * LOG2_E});
  }
}
