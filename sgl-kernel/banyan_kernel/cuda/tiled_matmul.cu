// epilogue(x @ weight.T + bias), for one weight or, if GROUPED, for the experts that each token was routed to.
//
// A block stays on its multiprocessor and takes tile after tile: TOKENS rows of x against two halves of HALF weight
// rows. With an activation, the halves are gate and up. One warpgroup copies operands into a ring of stages in shared
// memory, a line of 128 bytes of each weight row at a step, and two warpgroups multiply them.
//
// Reading the weights bounds tiles of few tokens. So the ring fills with weights before the kernel waits for its
// predecessor, and the tile is TRANSPOSED: weights take the side of the tensor cores that has 64 rows. Tensor cores
// bound tiles of 128 tokens, which cost less the other way round, where a thread needs only two tokens' scales.
//
// Rounding x to FP8 errs by 3%, which changes many a greedy token. So on short steps, where the tensor cores have time
// to spare, x comes with the REMAINDERS of that rounding, and they are multiplied too.
//
// The parts: tiled_matmul_schedule.cuh says which tile comes next, tiled_matmul_loads.cuh fills the ring,
// tiled_matmul_steps.cuh multiplies a stage in each weight format, tiled_matmul_handover.cuh passes an unfinished tile
// to another block, and tiled_matmul_epilogue.cuh writes a tile.

#include "tiled_matmul_epilogue.cuh"
#include "tiled_matmul_handover.cuh"
#include "tiled_matmul_loads.cuh"
#include "tiled_matmul_steps.cuh"

// Large tiles need more registers than an equal share, and take them from the copying warpgroup.
constexpr bool MOVES_REGISTERS = WAVES * WGMMA_COLUMNS >= 128;
static_assert(PRODUCERS == (MOVES_REGISTERS ? 128 : COPIERS));

__device__ void consume(const Problem& problem, const Schedule& schedule, Stage stage) {
  __shared__ Destinations destinations;
  for (int turn = 0; turn < schedule.own_tiles; ++turn) {
    const Tile tile = schedule.tile(problem, turn);
    const Destination destination = destination_of(problem, tile);
    Multiplier multiplier(problem, tile);
    Sums sums = {};
    if (tile.takes_over) take_over(problem, blockIdx.x - schedule.token_tiles, sums);
#pragma unroll 1
    for (int step = tile.first_step;; ++step) {
      multiplier.prepare(step);
      stage.await_full();
      multiplier.add(sums, stage);
      if (step + 1 == tile.end_step) break;
      stage.release();
      stage.advance();
    }

    if (tile.hands_over) {
      stage.release();
      hand_over(problem, sums);
    } else {  // the last stage is kept as room in which to rearrange the sums
      multiplier.finish(sums);
      write_tile(problem, tile, destination, sums, destinations, stage.weights());
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      stage.release();
    }
    stage.advance();
  }
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + PRODUCERS, 1)
    tiled_matmul(const __grid_constant__ Maps maps, const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) char operands[];
  __shared__ StageControls ring[STAGES];
  __shared__ ExpertLoads loads;
  if (threadIdx.x == 0) Stage::init(ring);
  if (threadIdx.x == CONSUMERS) prefetch_map(maps.weight);

  // The experts' first matmul waits for the routes before it lets later kernels start. So the second one may read the
  // routes, and fetch its weights, without waiting.
  if (GROUPED && !problem.is_down) await_predecessor();
  release_successor();
  const Schedule schedule(problem, loads);
  __syncthreads();

  if (warp_index() >= CONSUMERS / 32) {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (threadIdx.x < CONSUMERS + COPIERS) produce(maps, problem, schedule, Stage(ring, operands));
  } else {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    consume(problem, schedule, Stage(ring, operands));
  }
}
