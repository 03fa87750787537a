"""A process that runs one rank of a model. Rank 0 runs the schedulers too, and the others do as it says."""

import torch
from msgspec import structs

from banyan.distributed.broadcast import Broadcast, RankLink, common_capacity, follow
from banyan.distributed.groups import ALONE, ParallelContext
from banyan.distributed.world import World
from banyan.process.cards import check_card_count
from banyan.process.launch import Child
from banyan.protocol.plan import Runner
from banyan.runner.device import choose_device
from banyan.runner.model_runner import ModelRunner
from banyan.runner.outline import check_before_loading


def main(child: Child) -> None:
    runner, _, [link] = _load(child)
    child.ready()
    follow(runner, link)


def lead(child: Child) -> list[Runner]:
    """A runner for each scheduler, once all ranks are warm."""
    if child.config.parallel.ranks == 1:
        check_before_loading(child.config, ALONE, _take_device(child))
        return [ModelRunner(child.config)]
    return broadcasts(*_load(child))


def broadcasts(runner: Runner, parallel: ParallelContext, links: list[RankLink]) -> list[Runner]:
    """A runner for each DP rank, which is a set of ranks that attend together. `links` lead to ranks 1 and up."""
    sizes = parallel.sizes
    capacity = structs.replace(common_capacity(runner.capacity, links), schedulers=sizes.attn_dp_size)
    earlier_stages = links[sizes.tp_size - 1 :]
    runners: list[Runner] = []
    for first_rank in range(0, sizes.tp_size, parallel.attention.size):
        broadcast = Broadcast(
            capacity,
            head=runner if first_rank == 0 else links[first_rank - 1],
            same_stage=links[first_rank : first_rank + parallel.attention.size - 1],
            earlier_stages=earlier_stages,
            defers_steps=parallel.stages.on_host,
        )
        runners.append(broadcast)
    return runners


def _load(child: Child) -> tuple[ModelRunner, ParallelContext, list[RankLink]]:
    device = _take_device(child)
    world = World(child.config, child.rank, child.folder)
    world.watch()
    parallel = world.parallel_context(child.config.parallel, device)
    check_before_loading(child.config, parallel, device)
    return ModelRunner(child.config, parallel), parallel, world.links


def _take_device(child: Child) -> torch.device:
    config = child.config
    sizes = child.config.parallel
    ranks = sizes.dp_size * len(sizes.node_ranks)
    if config.runner.device == "cpu" or not torch.cuda.is_available():
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
        return choose_device(config.runner)
    check_card_count(config, torch.cuda.device_count())
    torch.cuda.set_device(sizes.base_gpu_id + child.local_rank * sizes.gpu_id_step)
    return choose_device(config.runner)
