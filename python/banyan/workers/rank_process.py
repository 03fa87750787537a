"""A process that runs one rank of a model. Rank 0 runs the schedulers too, and the others do as it says."""

import torch
from msgspec import structs

from banyan.distributed.broadcast import Broadcast, Link, common_capacity, follow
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


def broadcasts(runner: Runner, parallel: ParallelContext, links: list[Link]) -> list[Runner]:
    """One for each set of ranks that attend together."""
    sizes, capacity = parallel.sizes, common_capacity(runner.capacity, links)
    capacity = structs.replace(capacity, schedulers=sizes.attn_dp_size)
    each, before = parallel.attention.size, links[sizes.tp_size - 1 :]
    heads: list[Runner | Link] = [runner, *links[each - 1 : sizes.tp_size - 1 : each]]
    blocks = parallel.stages.on_host
    return [
        Broadcast(capacity, head, links[i * each : (i + 1) * each - 1], before, blocks) for i, head in enumerate(heads)
    ]


def _load(child: Child) -> tuple[ModelRunner, ParallelContext, list[Link]]:
    device = _take_device(child)
    world = World(child.config, child.rank, child.folder)
    world.watch()
    parallel = world.parallel_context(child.config.parallel, device)
    check_before_loading(child.config, parallel, device)
    return ModelRunner(child.config, parallel), parallel, world.links


def _take_device(child: Child) -> torch.device:
    config, sizes = child.config, child.config.parallel
    ranks = sizes.dp_size * len(sizes.node_ranks)
    if config.runner.device == "cpu" or not torch.cuda.is_available():
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
        return choose_device(config.runner)
    check_card_count(config, torch.cuda.device_count())
    torch.cuda.set_device(sizes.base_gpu_id + child.number * sizes.gpu_id_step)
    return choose_device(config.runner)
