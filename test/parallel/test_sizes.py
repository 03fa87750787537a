"""What each rank holds, and the sizes and pairs of features that are refused."""

import pytest
import torch
from safetensors.torch import load_file

from banyan.cli import main
from banyan.distributed.groups import Group, ParallelContext
from banyan.layers import sharding
from banyan.models.load import load_model
from banyan.settings.config import ModelConfig, ParallelConfig, StartupError
from checkpoints import write_checkpoint
from models.test_families import write_mxfp4
from models.variants import VARIANTS
from weights.test_quantized import FORMATS, SPARSE
from weights.writers import quantize_checkpoint


def share_of(folder, rank=0, stage=0, **settings):
    sizes = ParallelConfig(**settings)
    attention = sizes.tp_size // sizes.attn_dp_size
    groups = Group(rank, sizes.tp_size), Group(rank % attention, attention), Group(0, sizes.attn_dp_size)
    parallel = ParallelContext(sizes, *groups, stages=Group(stage, sizes.pp_size))
    return load_model(ModelConfig(str(folder)), torch.device("cpu"), parallel)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """4 heads, 2 KV heads, and 6 experts of 32 columns, in 2 layers."""
    family, settings = VARIANTS["qwen3-moe, sharded"]
    return write_checkpoint(tmp_path_factory.mktemp("model"), family, **settings)


def test_a_rank_holds_only_its_share(folder):
    def shapes(model):
        layer = model.layers[0]
        gate_up = model.parameters.targets[next(name for name in model.parameters.targets if "up_proj" in name)]
        experts = sum("layers.1" in name and "up_proj" in name for name in model.parameters.targets)
        kv_heads = model.caches[0].tensors[0].shape[0]
        return len(model.layers), layer[0].mixer.qkv.weight.shape[0], kv_heads, experts, len(gate_up)

    assert shapes(share_of(folder)) == (2, 128, 2, 6, 32)
    assert shapes(share_of(folder, 3, tp_size=4)) == (2, 48, 1, 6, 8)
    assert shapes(share_of(folder, 3, tp_size=4, ep_size=2)) == (2, 48, 1, 3, 16)
    assert shapes(share_of(folder, 1, tp_size=2, ep_size=2, attn_dp_size=2)) == (2, 128, 2, 3, 32)
    last = share_of(folder, stage=1, pp_size=2)
    assert shapes(last) == (1, 128, 2, 6, 32) and len(last.embedding) == 0


@pytest.mark.parametrize(
    "width, block, sizes",
    [
        (2880, 32, [736, 736, 704, 704]),  # gpt-oss
        (2880, 32, [384] * 2 + [352] * 6),
        (1536, 128, [256] * 4 + [128] * 4),  # MiniMax M2
        (768, 128, [128] * 4 + [64] * 4),  # Qwen3-30B-A3B, with fewer blocks than ranks
        (704, 128, [256, 256, 128, 64]),  # Gemma 4, whose last block is not whole
        (1536, 1, [192] * 8),
    ],
)
def test_ranks_share_columns_where_blocks_meet(width, block, sizes):
    shards = [sharding.share_in_blocks(width, rank, len(sizes), block) for rank in range(len(sizes))]
    assert [shard.size for shard in shards] == sizes
    assert [shard.start for shard in shards] == [0, *(shard.stop for shard in shards[:-1])]


@pytest.mark.parametrize(
    "name, width", [("fp8, blocks", 384), ("fp8, blocks", 640), ("awq", 192), ("compressed nvfp4", 96)]
)
def test_mlps_and_experts_stay_quantized_where_equal_shares_would_split_a_block(name, width, tmp_path):
    sizes = {"num_hidden_layers": 2, "mlp_only_layers": [0], "intermediate_size": width, "moe_intermediate_size": width}
    plain = write_checkpoint(tmp_path / "plain", "qwen3_moe", **SPARSE | sizes)
    writer, held, _ = FORMATS[name]
    quantized, expanded = quantize_checkpoint(plain, tmp_path, writer)
    exact = load_file(expanded / "model.safetensors")
    models = [share_of(quantized, rank, tp_size=4) for rank in range(4)]
    for model in models:
        assert {type(matmul.weight) for matmul in model.parameters.quantized} == {held}
        assert not [name for name in model.parameters.targets if "_proj" in name]
    for mlp in "model.layers.0.mlp", "model.layers.1.mlp.experts.5":
        for weight, dimension in (f"{mlp}.up_proj.weight", 0), (f"{mlp}.down_proj.weight", 1):
            joined = torch.cat([model.parameters.read(weight) for model in models], dimension)
            torch.testing.assert_close(joined, exact[weight])


def test_fewer_mxfp4_blocks_than_ranks_are_refused_with_the_sizes_that_fit(tmp_path):
    write_mxfp4(tmp_path, intermediate_size=96)
    with pytest.raises(StartupError, match="3 MXFP4 blocks of each expert .* 4 ranks. .* --tp-size may be 1, 2;"):
        share_of(tmp_path, tp_size=4)


@pytest.mark.parametrize("size", [5, 320, 50257, 128256])
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_shares_of_the_vocabulary_are_equal_and_cover_it(size, ranks):
    shards = [sharding.vocabulary(ParallelContext(attention=Group(rank, ranks)), size) for rank in range(ranks)]
    assert len({shard.size for shard in shards}) == 1 and shards[0].size < size / ranks + 128
    assert set().union(*(range(shard.start, shard.stop) for shard in shards)) == set(range(size))


@pytest.mark.parametrize(
    "sizes, complaint",
    [
        ({"tp_size": 3}, "4 attention heads do not divide among 3 ranks. .* --tp-size may be 1, 2, 4"),
        ({"tp_size": 4, "ep_size": 4}, "6 experts do not divide among 4 ranks. .* --ep-size may be 1, 2."),
        ({"tp_size": 8}, "--attn-dp-size may be 2, 4, 8."),
        ({"pp_size": 3}, "2 layers, so --pp-size may be from 1 to 2."),
        ({"pp_size": 2, "pp_layer_partition": "1,2"}, "adds up to 3, and the model has 2 layers."),
    ],
)
def test_a_size_that_does_not_fit_the_model_is_refused_with_those_that_do(folder, sizes, complaint):
    with pytest.raises(StartupError, match=complaint):
        share_of(folder, **sizes)


def test_stages_that_would_part_a_layer_from_the_kv_that_it_shares_are_refused(tmp_path):
    family, settings = VARIANTS["gemma 4, shared KV, per-layer embeddings"]
    write_checkpoint(tmp_path, family, **settings)
    with pytest.raises(StartupError, match="Layer 3 shares the KV of layer 2.* Keep layers 1 to 4 in one stage"):
        share_of(tmp_path, pp_size=2)


@pytest.mark.parametrize(
    "flags, complaint",
    [
        ("--tp-size 0", "--tp-size must be from 1 to 1024"),
        ("--tp-size 6 --ep-size 4", "--ep-size is 4 and must divide --tp-size, so it may be 1, 2, 3, 6."),
        ("--tp-size 2 --attn-dp-size 4", "so it may be 1, 2."),
        ("--tp-size 2 --pp-size 2 --nnodes 3", "so it may be 1, 2, 4."),
        ("--tp-size 2 --nnodes 2", "--nnodes needs --dist-init-addr"),
        ("--tp-size 2 --nnodes 2 --dist-init-addr node0", "must be HOST:PORT"),
        ("--tp-size 2 --node-rank 1", "--node-rank may be from 0 to 0"),
        ("--pp-size 2 --pp-layer-partition 4", "a count for each"),
        ("--pp-size 2 --pp-layer-partition 4,0", "must be counts such as"),
        ("--tp-size 2 --enable-two-batch-overlap", "needs --attn-dp-size"),
        ("--pp-size 2 --speculative-algorithm NGRAM", "cannot use --pp-size with --speculative-algorithm"),
    ],
)
def test_flags_that_do_not_fit_each_other_are_refused_before_anything_starts(flags, complaint, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # the test's process keeps its own handlers
    with pytest.raises(SystemExit) as refusal:
        main(["serve", "--model-path", "absent", "--port", "0", *flags.split()])
    assert complaint in str(refusal.value)
