"""How the ranks of one model find each other, form groups, and notice that one of them is gone.

Rank 0 has the scheduler. Stages count backwards from it, so that the rank that samples has the grammars' masks at hand.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterable
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]

from banyan.distributed.broadcast import RankLink
from banyan.distributed.groups import Group, ParallelContext
from banyan.distributed.interfaces import gloo_on, interface_with
from banyan.settings.config import Config, ParallelConfig, StartupError

logger = logging.getLogger(__name__)

BEAT_SECONDS = 1.0
COLLECTIVE_TIMEOUT = timedelta(hours=2)  # a rank may still be loading. It is the heartbeat that finds faults.
# What may differ between machines: where things are, and what only the front reads.
OWN_SECTIONS = {"chat", "http", "trace", "access", "storage"}
OWN_SETTINGS = {"model_path", "tokenizer_path", "download_dir", "speculative_draft_model_path", "lora_paths"}
OWN_SETTINGS |= {"node_rank", "dist_init_addr", "base_gpu_id", "mem_fraction_static"}


class World:
    """Making one waits for all the others. `links` lead from rank 0 to each other rank, or from that rank to rank 0."""

    def __init__(self, config: Config, rank: int, folder: Path) -> None:
        self.rank = rank
        self._sizes = config.parallel
        self._deadline = time.monotonic() + config.parallel.dist_timeout
        try:
            store, host = self._open_store(folder)
            self._wait_for_all_ranks(store, config)
            self._interface = _interface(host)
            if self._sizes.nnodes > 1:  # on one machine, cli.py decides
                os.environ.setdefault("NCCL_SOCKET_IFNAME", self._interface)
            silence = timedelta(seconds=config.parallel.dist_timeout)
            with gloo_on(self._interface):
                dist.init_process_group("gloo", store=store, rank=rank, world_size=self._sizes.ranks, timeout=silence)
            self.links = self._link(store, host, folder)
        except RuntimeError as error:
            raise StartupError(f"Rank {rank} lost the others while joining: {str(error).splitlines()[0]}") from error

    def watch(self) -> None:
        """From now on this process exits once another dies, or stays silent for --dist-timeout."""
        with gloo_on(self._interface):  # a group of its own, since libraries use the default one
            group = dist.new_group(timeout=timedelta(seconds=self._sizes.dist_timeout))

        def beat() -> None:
            try:
                while True:
                    dist.all_reduce(torch.zeros(1), group=group)
                    time.sleep(BEAT_SECONDS)
            except RuntimeError as error:
                logger.error("Another rank has died or fallen silent: %s", str(error).splitlines()[0])
            os._exit(1)

        threading.Thread(target=beat, name="beat", daemon=True).start()

    def parallel_context(self, sizes: ParallelConfig, device: torch.device) -> ParallelContext:
        """All ranks call it together."""
        nccl = device.type == "cuda" and sizes.gpu_id_step > 0
        # [stage, attention DP rank, attention TP rank]. It is flipped so that rank 0 is in the last stage.
        grid = torch.arange(sizes.ranks).view(sizes.pp_size, sizes.attn_dp_size, -1).flip(0)
        tensor = self._group(grid.flatten(1), nccl)
        parallel = ParallelContext(
            sizes,
            tensor,
            attention=self._group(grid.flatten(0, 1), nccl) if sizes.attn_dp_size > 1 else tensor,
            peers=self._group(grid.mT.flatten(0, 1), nccl),
            hosts=self._group(grid.flatten(1), False) if sizes.attn_dp_size > 1 else Group(),
            stages=self._group(grid.flatten(1).T, nccl),
        )
        if nccl:
            _warm_up_nccl(parallel, device)
        return parallel

    def _group(self, table: torch.Tensor, nccl: bool) -> Group:
        """Makes a group of each row, and returns this rank's."""
        own = Group()
        if table.shape[1] == 1:
            return own
        for members in table.tolist():
            with gloo_on(self._interface):
                handle = dist.new_group(members, COLLECTIVE_TIMEOUT, "nccl" if nccl else "gloo")
            if self.rank in members:
                own = Group(members.index(self.rank), len(members), tuple(members), handle=handle, on_host=not nccl)
        return own

    def _open_store(self, folder: Path) -> tuple[Any, str]:
        """Also returns the address that this machine is reached at."""
        sizes = self._sizes
        if sizes.nnodes == 1:
            return FileStore(str(folder / "ranks"), sizes.ranks), "127.0.0.1"
        host, port = sizes.meeting_point
        timeout = timedelta(seconds=sizes.dist_timeout)
        while True:  # node 0 may start later, and in a cluster its name may resolve later
            try:
                if self.rank > 0:
                    with socket.create_connection((host, port), 5) as probe:
                        own = probe.getsockname()[0]
                    return TCPStore(host, port, timeout=timeout), own
                family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
                listener = socket.create_server(address, family=family)  # torch's own would bind every interface
                store = TCPStore(
                    host,
                    port,
                    is_master=True,
                    timeout=timeout,
                    wait_for_workers=False,
                    master_listen_fd=listener.detach(),
                )
                return store, str(address[0])
            except OSError as error:
                may_pass = self.rank > 0 or isinstance(error, socket.gaierror)
                if not may_pass or time.monotonic() > self._deadline:
                    fault = f"Node 0 did not answer in {sizes.dist_timeout:g} s" if self.rank else "Cannot listen"
                    raise StartupError(f"{fault} at --dist-init-addr {sizes.dist_init_addr}: {error}.") from error
                time.sleep(0.2)

    def _wait_for_all_ranks(self, store: Any, config: Config) -> None:
        """Also compares their settings, since ranks that differ would wait for ever in different collectives."""
        sizes = self._sizes
        encoded = msgspec.json.encode(_shared_settings(config))
        store.set(f"settings/{self.rank}", encoded)
        if store.add(f"claims/{self.rank}", 1) > 1:
            raise StartupError(f"Another machine has --node-rank {sizes.node_rank} too.")
        own = msgspec.json.decode(encoded)  # so that tuples have become lists, as in the others'
        absent = set(range(sizes.ranks))
        while True:
            arrived = [rank for rank in absent if store.check([f"settings/{rank}"])]
            for rank in arrived:
                absent.remove(rank)
                _check_same_settings(own, msgspec.json.decode(store.get(f"settings/{rank}")), rank)
            if not absent:
                return
            if time.monotonic() > self._deadline:
                nodes = {rank // len(sizes.node_ranks) for rank in absent}
                raise StartupError(
                    f"Rank {_listed(absent)} of node {_listed(nodes)} did not join in {sizes.dist_timeout:g} s. "
                    "Start every node with the same --dist-init-addr, or raise --dist-timeout."
                )
            time.sleep(0.05)

    def _link(self, store: Any, host: str, folder: Path) -> list[RankLink]:
        if self.rank > 0:
            return [RankLink(store.get(f"link/{self.rank}").decode())]
        tcp_address = f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*"
        links = []
        for rank in range(1, self._sizes.ranks):
            address = f"ipc://{folder}/rank{rank}" if rank in self._sizes.node_ranks else tcp_address
            links.append(RankLink(address, listens=True))
            store.set(f"link/{rank}", links[-1].address)
        return links


def _shared_settings(config: Config) -> dict[str, Any]:
    """Those that must be the same on every machine."""
    shared: dict[str, Any] = {}
    for section_name, section in asdict(config).items():
        if section_name not in OWN_SECTIONS:
            shared |= {name: value for name, value in section.items() if name not in OWN_SETTINGS}
    return shared


def _check_same_settings(own: dict[str, Any], theirs: dict[str, Any], their_rank: int) -> None:
    flags = [f"--{name.replace('_', '-')}" for name, value in own.items() if theirs.get(name) != value]
    if flags:
        time.sleep(BEAT_SECONDS)  # for the others to see it too, before the store goes
        raise StartupError(f"Every node needs the same {', '.join(flags)}, and rank {their_rank}'s differs.")


def _warm_up_nccl(parallel: ParallelContext, device: torch.device) -> None:
    """NCCL allocates on first use, which has to come before the KV pool takes the memory, and before any capture."""
    for group in parallel.tensor, parallel.attention, parallel.peers:
        rows = torch.zeros(group.size, 1 << 20, device=device)
        group.sum(rows)
        group.share(rows)
        own_rows = group.scatter_sum(rows)()
        group.gather(own_rows)()
    token = torch.zeros(1, device=device)
    stages = parallel.stages
    if not parallel.embeds:
        stages.receive(token, stages.rank - 1)
    if not parallel.samples:
        stages.send(token, stages.rank + 1).wait()
    torch.cuda.synchronize()


def _interface(address: str) -> str:
    if interface := interface_with(address):
        return interface
    raise StartupError(f"No interface has the address {address}. Give --dist-init-addr one that the other nodes reach.")


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, sorted(numbers)))
