"""Whether there is a host tier, and how large it is, with the memory that made-up cgroup folders leave."""

import resource

import psutil
import pytest
import torch

import serving
from banyan.kv_transfer import connector, pages
from banyan.kv_transfer.pages import PageCopier
from banyan.kv_transfer.tier_pages import TierPages
from banyan.kv_transfer.tier_size import TierSize, size_tier, wants_tier
from banyan.process import memory
from banyan.runner.model_runner import ModelRunner
from banyan.settings.command_line import config_from_settings
from operation.support import COMPLETIONS, scrape
from runner.driving import configure
from scheduler.simulation import text
from serving import Server, wait_until

MIB, GIB = 1 << 20, 1 << 30
V2 = "memory.max", "memory.current", "anon 5\nactive_file {0}\ninactive_file {0}\n"
V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "rss 5\ntotal_active_file {0}\ntotal_inactive_file {0}\n"


def write_cgroup(folder, version, limit, usage, page_cache=0):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / version[0]).write_text(f"{limit}\n")
    (folder / version[1]).write_text(f"{usage}\n")
    (folder / "memory.stat").write_text(version[2].format(page_cache // 2))


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """On a machine with 900 of 1,000 GiB free."""
    machine = psutil.virtual_memory()._replace(total=1000 * GIB, available=900 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    return tmp_path


@pytest.mark.parametrize(
    ("own", "folder", "version"),
    [
        ("0::/", "", V2),
        ("0::/pods/a/b", "pods/a", V2),
        ("5:cpu,cpuacct:/x\n4:memory:/docker/abc\n0::/", "memory", V1),
        ("4:memory:/slurm/job\n0::/", "memory/slurm/job", V1),
    ],
)
def test_free_memory_is_what_the_tightest_cgroup_leaves_beside_its_page_cache(cgroups, own, folder, version):
    (cgroups / "own").write_text(own)
    write_cgroup(cgroups / "pods/a/b", V2, "max", 50 * GIB)
    write_cgroup(cgroups / "memory/slurm", V1, 9223372036854771712, 500 * GIB)
    assert memory.host_memory()[:2] == (900 * GIB, 1000 * GIB)
    write_cgroup(cgroups / folder, version, 100 * GIB, usage=90 * GIB, page_cache=30 * GIB)
    assert memory.host_memory()[:2] == (40 * GIB, 100 * GIB)


@pytest.mark.parametrize(
    ("settings", "on_gpu", "generates", "wanted"),
    [
        ({}, True, True, True),
        ({}, False, True, False),
        ({}, True, False, False),
        ({"disable_hierarchical_cache": True}, True, True, False),
        ({"disable_radix_cache": True}, True, True, False),
        ({"enable_hierarchical_cache": True}, False, True, True),
    ],
)
def test_the_tier_is_on_by_default_only_where_a_gpu_reuses_prefixes(settings, on_gpu, generates, wanted):
    assert wants_tier(config_from_settings({"model_path": "m"} | settings), on_gpu, generates) == wanted


@pytest.mark.parametrize(
    ("settings", "free_gib", "pages"),
    [
        ({}, 1000, 96),
        ({}, 94, 60),
        ({}, 12, 0),
        ({}, 1, 0),
        ({"dp_size": 2, "tp_size": 2}, 136, 20),
        ({"hicache_ratio": 0.5}, 94, 24),
        ({"hicache_size": 11}, 94, 10),
        ({"enable_hierarchical_cache": True}, 12, 9),
    ],
)
def test_a_pool_of_48_gib_gets_the_tier_that_the_host_can_spare(settings, free_gib, pages):
    config = config_from_settings({"model_path": "m"} | settings)
    assert size_tier(config, pool_pages=48, page_bytes=GIB, free_bytes=free_gib * GIB).pages == pages


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_tier_stops_growing_when_others_take_the_memory(cgroups, monkeypatch, device):
    monkeypatch.setattr(pages, "SLAB_BYTES", 1)  # so a slab has 16 pages
    (cgroups / "own").write_text("0::/")
    write_cgroup(cgroups, V2, 100 * GIB, usage=50 * GIB)
    pool = torch.randint(256, (1, 20, 1 << 16), dtype=torch.uint8, device=device)
    copier = PageCopier([pool])
    host = TierPages(64, copier.page_bytes, copier.device, least_free_bytes=4 * GIB)
    host.grow(16).result()
    copier.copy([1, 2], host, [14, 15], to_host=True).result()
    assert host.runs([0])[0].is_pinned() == (device == "cuda")

    write_cgroup(cgroups, V2, 100 * GIB, usage=97 * GIB)
    assert isinstance(host.grow(17).exception(), MemoryError) and host.ready_pages == 16
    copier.copy([5, 6], host, [14, 15], to_host=False).result()
    assert torch.equal(pool[:, 5:7], pool[:, 1:3])


def test_a_default_tier_whose_buffers_cannot_be_allocated_is_left_out(tiny_model, monkeypatch):
    def fail(banks):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(connector, "wants_tier", lambda *_, **__: True)
    monkeypatch.setattr(connector, "size_tier", lambda *_: TierSize(10, 10))
    monkeypatch.setattr(connector, "PageCopier", fail)
    assert ModelRunner(configure(tiny_model, max_total_tokens=256)).capacity.host_pages == 0


@pytest.mark.gpu
def test_a_gpu_has_the_tier_without_a_flag(tiny_model):
    capacity = ModelRunner(configure(tiny_model, device="cuda", max_total_tokens=1024)).capacity
    assert (capacity.host_pages, capacity.ready_host_pages) == (2 * capacity.pool_pages, 0)


def evict_and_ask_again(server):
    """The cached tokens of a prompt, after others have filled the pool."""
    for seed in 0, 1, 2, 3, 0:
        usage = server.post(COMPLETIONS, prompt=text(seed, 193), max_tokens=1)["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


FLAGS = "--device", "cpu", "--max-total-tokens", 512


def customize_servers(folder, monkeypatch, source):
    """Each process of a server runs the source as it starts."""
    (folder / "sitecustomize.py").write_text(source)
    monkeypatch.setitem(serving.ENVIRONMENT, "PYTHONPATH", f"{folder}:{serving.ENVIRONMENT['PYTHONPATH']}")


@pytest.mark.slow
def test_a_server_starts_with_the_tier_that_its_cgroup_allows(tiny_model, tmp_path, monkeypatch):
    """The cgroup is a folder of made-up files, which the server's processes are told to read."""
    (tmp_path / "own").write_text("0::/")
    write_cgroup(tmp_path, V2, 4 * GIB, usage=4 * GIB - 400 * MIB)
    customize_servers(
        tmp_path,
        monkeypatch,
        "from pathlib import Path\nfrom banyan.process import memory\n"
        "memory.CGROUP_ROOT = Path(__file__).parent\nmemory.OWN_CGROUPS = memory.CGROUP_ROOT / 'own'\n",
    )
    with Server(tiny_model, *FLAGS, "--enable-hierarchical-cache", "--hicache-size", 100) as server:
        assert "in up to 0.29 GiB" in server.log()
        info = server.request("/server_info")[1]
        assert info["enable_hierarchical_cache"] and info["host_tier_tokens"] > 512
        assert evict_and_ask_again(server) == 192
        wait_until(lambda: scrape(server)("banyan:restored_tokens_total") == 192)


@pytest.mark.slow
def test_a_server_whose_kernel_refuses_it_the_tier_stays_alive(tiny_model, tmp_path, monkeypatch):
    """It has the tier that a GPU would have by default, whose memory is taken while it serves."""
    source = "from banyan.kv_transfer import tier_size\ntier_size.wants_tier = lambda *_, **__: True\n"
    customize_servers(tmp_path, monkeypatch, source)
    with Server(tiny_model, *FLAGS, "--hicache-size", 1) as server:
        server.post(COMPLETIONS, prompt=text(9, 193), max_tokens=1)
        scheduler = server.child("scheduler")
        limit = scheduler.memory_info().data + 128 * MIB  # half of a slab
        scheduler.rlimit(resource.RLIMIT_DATA, (limit, limit))
        assert evict_and_ask_again(server) == 0
        assert "no more memory for its tier" in server.log() and server.request("/health_generate")[0] == 200
