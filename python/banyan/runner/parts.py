"""Makes the parts of a runner: the weights, then the pools in the memory that is left, then the passes over them."""

from dataclasses import replace

import torch
from msgspec import structs
from torch import Tensor

from banyan.distributed.groups import Place
from banyan.distributed.relay import Relay
from banyan.models.choice import open_model
from banyan.models.compiled import compile_model
from banyan.models.cross_decoder import CrossDecoder
from banyan.models.interface import Model
from banyan.models.pooling.loader import load_pooled, pools
from banyan.models.seq2seq.model import Seq2Seq
from banyan.models.transformer import Decoder
from banyan.protocol.capacity import Capacity
from banyan.runner import flashinfer
from banyan.runner.batch import Shape, StepBuffer
from banyan.runner.caches.groups import GroupedCache
from banyan.runner.caches.layout import CacheLayout, Shares
from banyan.runner.caches.storage import allocate_groups, allocate_kv, working_bytes
from banyan.runner.drafting import DraftPass
from banyan.runner.forward import ForwardPass
from banyan.runner.inputs.cross_planner import CrossPlanner
from banyan.runner.inputs.encoder_kv import EncoderPass, PicturePass
from banyan.runner.inputs.lora import Adapters
from banyan.runner.inputs.vision import VisionEncoder
from banyan.runner.limits import Limits
from banyan.runner.outputs.pooler import Pooler
from banyan.runner.outputs.sampler import Sampler
from banyan.runner.slots import SlotTable
from banyan.settings import compatibility
from banyan.settings.config import Config
from banyan.speculative.drafter import Drafter, tree_shapes
from banyan.speculative.eagle import EagleDrafter
from banyan.speculative.head_files import load_head
from banyan.speculative.ngram import NgramDrafter
from banyan_kernel import attention_planner
from banyan_kernel.worklist import Planner

HEAVY_WEIGHTS = 4 << 30  # bytes. With fewer, launches and KV take most of a decode step.


class Parts:
    """A part that the model or the flags do not call for is None."""

    def __init__(self, config: Config, place: Place, device: torch.device) -> None:
        self.place, self.device, self._trees = place, device, tree_shapes(config.speculation)
        self._branches = bool(self._trees) and self._trees[0].width > 1
        self._load(config)
        self._allocate(config)
        self._connect(config)

    def _load(self, config: Config) -> None:
        device, pooling = self.device, pools(config.model)
        compatibility.check(config, *[compatibility.POOLING] * pooling)
        self._pooled = pooled = load_pooled(config.model, device) if pooling else None
        self.model = model = pooled.model if pooled else open_model(config.model, device, self.place)
        self._heavy = device.type == "cuda" and torch.cuda.memory_allocated(device) >= HEAVY_WEIGHTS
        self._layout = CacheLayout.of(model, config)
        compatibility.check(config, *_traits(model, self._layout))
        if config.runner.enable_torch_compile:
            compile_model(model)
        self.limits = limits = Limits.of(config, model, device, whole=pooled is not None and pooled.about.whole)
        self._head = None
        if compatibility.DRAFT_HEAD.is_flagged(config):
            assert isinstance(model, Decoder)
            self._head = load_head(config, model)
        self.adapters = Adapters(config, model, limits.rows, limits.most_logits) if config.lora.enabled else None
        self.vision = VisionEncoder.open(config, model, limits.rows, limits.tokens, device)
        compatibility.check(config, *[compatibility.IMAGES] * bool(self.vision))

    def _allocate(self, config: Config) -> None:
        model, spec, limits, device, layout = self.model, self.model.spec, self.limits, self.device, self._layout
        nodes, windows = self._trees[0].nodes if self._trees else 1, len(layout.windows) if layout else 0
        self.slots = SlotTable(limits.rows, limits.length, limits.page_size, spec.vocab_size, nodes, device, windows)
        self._truncate = None
        if config.runner.sampling_backend == "flashinfer":
            flashinfer.prepare_truncate(device)
            self._truncate = flashinfer.truncate
        head_groups, working = [self._head.cache_group] if self._head else [], self._working_bytes()
        self.groups = None
        if layout:
            shares = Shares(layout, config.cache, model.dtype, limits.page_size, limits.tokens, limits.rows)
            stores, head_pools = allocate_groups(shares, head_groups, config.runner, working, device)
            self.groups = GroupedCache(shares, stores, self.slots, spec, limits.logits)
            self.pools = [*stores.full, *stores.windows, *stores.states, *head_pools]
        else:
            groups = [model.cache_group, *head_groups]
            self.pools = allocate_kv(groups, model.dtype, config.runner, limits.page_size, working, device)

    def _working_bytes(self) -> int:
        """What a step needs beside the pools."""
        model, limits, taps = self.model, self.limits, len(self._head.spec.taps) if self._head else 0
        own = working_bytes(model, limits.tokens + limits.captured_tokens, limits.most_logits, taps)
        gathered = (self.place.peers.size - 1) * limits.tokens * (model.spec.picks + 4) * model.spec.hidden_size
        others = self.vision.working_bytes() if self.vision else 0
        others += self.adapters.working_bytes(limits.tokens) if self.adapters else 0
        return own + gathered * model.dtype.itemsize + others

    def _connect(self, config: Config) -> None:
        model, spec, limits, slots, kv = self.model, self.model.spec, self.limits, self.slots, self.pools[0]
        if self.groups:
            planner, paged = self.groups.planner, self.groups.paged
        else:
            planner = attention_planner(kv[0, 0], spec.heads, spec.plain_softmax, model.cache_group.latent)
            paged = [(kv, slots.device)]
        if self._pooled and self._pooled.bidirectional:
            planner = replace(planner, causal=False)
        largest = Shape(limits.tokens, planner.largest_size(limits.tokens, limits.rows))
        buffer = StepBuffer(limits.rows, limits.logits, largest, slots.padding_slot, self.device)
        inputs, gathered = buffer.inputs(limits.tokens), paged if self._branches else []
        self.sampler = Sampler(model, slots.device, inputs, self._truncate, gathered, self.place.attention)
        self.pooler = Pooler(self._pooled, slots, self.sampler.hidden, limits.tokens) if self._pooled else None
        self.drafts, taps = self._drafting(buffer)

        self.cross = self._cross_planner(planner)
        attention = relay = None
        if compatibility.FLASHINFER.is_flagged(config):
            pages = slots.host_pages.shape[1]
            attention = flashinfer.FlashInferAttention(spec.heads, kv, limits.rows, pages, spec.softmaxes)
        if self.place.stages.size > 1:
            relay = Relay(self.place, model.embedding.new_zeros(limits.tokens, spec.hidden_size))
        lists = self.cross or self.groups
        extensions = self.pooler and self.pooler.bidirectional, self.vision and self.vision.mrope, lists
        self.forward = ForwardPass(
            model, kv, slots, buffer, self.sampler.hidden, planner, attention,
            self.pooler.taps if self.pooler else taps, self._branches, limits.captures_prefill,
            lists, [extension for extension in extensions if extension], self.adapters, self.place, relay,
        )  # fmt: skip

    def _cross_planner(self, planner: Planner) -> CrossPlanner | None:
        model, kv, slots, tokens = self.model, self.pools[0], self.slots, self.limits.tokens
        if isinstance(model, Seq2Seq):
            return CrossPlanner(EncoderPass(model, kv, planner, slots, tokens), planner, slots, tokens)
        if isinstance(model, CrossDecoder) and self.vision:
            return CrossPlanner(PicturePass(model, kv, self.vision, slots), planner, slots, tokens)
        return None

    def _drafting(self, buffer: StepBuffer) -> tuple[DraftPass | None, dict[int, Tensor]]:
        """The pass, and the layers that it taps."""
        if not self._trees:
            return None, {}
        drafter: Drafter = NgramDrafter()
        planner, kv = None, self.pools[-1]
        if head := self._head:
            drafter = EagleDrafter(head, kv, self._trees, self.limits.rows, self.limits.tokens)
            planner = attention_planner(kv[0, 0], head.spec.layer.attention.heads, latent=head.cache_group.latent)
        return DraftPass(drafter, self._trees, planner, self.slots, buffer, self.sampler.tips), drafter.taps

    def weights(self) -> list[Tensor]:
        """Those whose memory can be released."""
        towers = self.vision.tower.weights.tensors() if self.vision else ()
        return [*self.model.weights, *towers, *([self.adapters.banks.memory] if self.adapters else [])]

    def capacity(self, config: Config, processors: tuple[str, ...]) -> Capacity:
        model, spec, limits = self.model, self.model.spec, self.limits
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"
        capacity = Capacity(
            name, spec.vocab_size, spec.context_length, limits.page_size, self.pools[0].shape[2] - 1, limits.rows,
            self.drafts.offers if self.drafts else (), spec.hidden_size, processors, self._heavy,
            pooling=self._pooled.about if self._pooled else None,
            encoder_decoder=model.about if isinstance(model, Seq2Seq) else None,
            crosses_to_pictures=isinstance(model, CrossDecoder),
            stages=self.place.stages.size,
        )  # fmt: skip
        if self.adapters:
            places, names = config.lora.max_device_loras, tuple(self.adapters.images)
            capacity = structs.replace(capacity, adapter_places=places, adapters=names)
        return self.groups.amend(capacity) if self.groups else capacity


def _traits(model: Model, layout: CacheLayout | None) -> list[compatibility.Feature]:
    traits = {
        compatibility.FALLBACK: not isinstance(model, Decoder | Seq2Seq),
        compatibility.CROSS_ATTENTION: isinstance(model, Seq2Seq | CrossDecoder),
        compatibility.NO_DRAFT_LAYER: not (isinstance(model, Decoder) and model.spec.draft_layers),
        compatibility.UNUSUAL_ATTENTION: not model.spec.plain_softmax or model.cache_group.latent,
        compatibility.SEVERAL_POOLS: layout is not None,
        compatibility.RECURRENT: layout is not None and layout.state is not None,
    }
    return [trait for trait, holds in traits.items() if holds]
