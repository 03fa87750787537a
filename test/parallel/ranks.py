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

from banyan.distributed.broadcast import follow
from banyan.distributed.world import World
from banyan.runner.model_runner import ModelRunner, choose_device
from banyan.settings.config import Config, ParallelConfig, StartupError
from banyan.workers.rank_process import broadcasts
from serving import ENVIRONMENT


class Rank:
    def __init__(self, rank, size, folder):
        self.world = World(Config(parallel=ParallelConfig(tp_size=size)), rank, Path(folder))
        self._contexts = {}

    def load(self, config):
        if config.parallel not in self._contexts:
            self._contexts[config.parallel] = self.world.parallel_context(config.parallel, choose_device(config.runner))
        parallel = self._contexts[config.parallel]
        return ModelRunner(config, parallel), parallel


@contextlib.contextmanager
def started(size, program=__file__):
    """Gives `runners(config, **sizes)`, which returns the new config and a runner for each scheduler."""
    with tempfile.TemporaryDirectory() as folder:
        commands = [[sys.executable, program, str(rank), str(size), folder] for rank in range(1, size)]
        others = [subprocess.Popen(command, stdin=subprocess.PIPE, env=ENVIRONMENT) for command in commands]
        try:
            first, following = Rank(0, size, folder), []

            def runners(config, **sizes):
                config = replace(config, parallel=ParallelConfig(gpu_id_step=0, **sizes))
                while following:
                    following[-1].finish_poll()  # or its answer would be taken for the next runner's capacity
                    following.pop().send(b"")
                for other in others:
                    other.stdin.write(msgspec.json.encode(config) + b"\n")
                    other.stdin.flush()
                loaded = first.load(config)
                following.extend(first.world.links)
                return config, broadcasts(*loaded, first.world.links)

            yield runners
        finally:
            for other in others:
                other.kill()
                other.wait()
            if dist.is_initialized():
                dist.destroy_process_group()


def follow_each(before=lambda config: None):
    own = Rank(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    for line in sys.stdin:
        before(config := msgspec.json.decode(line, type=Config))
        with contextlib.suppress(StartupError):  # rank 0 raises the same
            follow(own.load(config)[0], *own.world.links)


if __name__ == "__main__":
    follow_each()
