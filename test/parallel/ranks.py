"""Real ranks that run one configuration after another, so that a table of cases costs one start.

The test's process is rank 0. Run as a program, this file is any other rank.
"""

import contextlib
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec
import torch.distributed as dist

from banyan.config import Config, ParallelConfig
from banyan.distributed.broadcast import follow
from banyan.distributed.world import World
from banyan.managers.rank_process import broadcasts
from banyan.runner.model_runner import ModelRunner, choose_device
from serving import ENVIRONMENT


class Rank:
    def __init__(self, rank, size, folder):
        self.world = World(Config(parallel=ParallelConfig(tp_size=size)), rank, Path(folder))
        self._places = {}

    def load(self, config):
        if config.parallel not in self._places:
            self._places[config.parallel] = self.world.place(config.parallel, choose_device(config.runner))
        place = self._places[config.parallel]
        return ModelRunner(config, place), place


@contextlib.contextmanager
def started(size):
    """Gives `runners(config, **sizes)`, which returns the new config and a runner for each scheduler."""
    with tempfile.TemporaryDirectory() as folder:
        commands = [[sys.executable, __file__, str(rank), str(size), folder] for rank in range(1, size)]
        others = [subprocess.Popen(command, stdin=subprocess.PIPE, env=ENVIRONMENT) for command in commands]
        try:
            first, following = Rank(0, size, folder), []

            def runners(config, **sizes):
                config = replace(config, parallel=ParallelConfig(gpu_id_step=0, **sizes))
                while following:
                    following.pop().send(b"")
                for other in others:
                    other.stdin.write(msgspec.json.encode(config) + b"\n")
                    other.stdin.flush()
                following.extend(first.world.links)
                return config, broadcasts(*first.load(config), first.world.links)

            yield runners
        finally:
            for other in others:
                other.kill()
                other.wait()
            if dist.is_initialized():
                dist.destroy_process_group()


if __name__ == "__main__":
    own = Rank(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    for line in sys.stdin:
        follow(own.load(msgspec.json.decode(line, type=Config))[0], *own.world.links)
