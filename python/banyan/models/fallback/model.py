"""One of transformers' causal models, as the runner sees a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch, KVCache, StateCache
from banyan.models.fallback.attention import NAME, STEP, AttentionCalls
from banyan.protocol.cache_spec import CacheSpec
from banyan.settings import compatibility
from banyan_kernel import Residual
from banyan_kernel.attention.backends import PortableAttention
from banyan_kernel.attention.variant import AttentionVariant
from banyan_kernel.attention.worklist import WorkList

TRIAL = 4, 1, 1, 1, 1  # the chunks that a trial prompt is run in
TRIAL_PAGE = 16


class Unservable(Exception):
    """Says why a model cannot run on paged attention."""


@dataclass(frozen=True)
class Sizes:
    vocab_size: int
    hidden_size: int
    context_length: int
    intermediate_size: int
    top_k: int


class TransformersModel:
    """Takes over `model`, which comes with eager attention. Its states are those after the final norm."""

    reads_segments = False
    cross_encoder = None
    pooling = None
    checkpoint = None
    adaptable = ()
    readout = None
    rope = None

    def __init__(self, model: Any, context_length: int) -> None:
        self._model = model
        self._body = model.get_decoder()
        self.dtype = model.dtype
        self.embedding: Tensor = model.get_input_embeddings().weight
        self.weights: list[Tensor] = [weight.detach() for weight in model.parameters()]
        prompt = torch.randint(len(self.embedding), (sum(TRIAL),), generator=torch.Generator().manual_seed(0))
        prompt, places = prompt.to(self.embedding.device), torch.arange(len(prompt), device=self.embedding.device)
        prompt[-1] = len(self.embedding) - 1  # some models have a second table, which the last tokens overrun
        expected = model(input_ids=prompt[None], use_cache=False).logits[0]
        wrapped = model.base_model(input_ids=prompt[None], use_cache=False)  # a multimodal model's is around the body

        model.set_attn_implementation(NAME)
        self._run_body = self._body.forward
        survey = AttentionCalls()
        output = self._run(survey, places, input_ids=prompt[None])
        # The body now hands back what it is given, which leaves of the model its head, with any scale or cap.
        model.base_model.forward = lambda *_, inputs_embeds, **__: type(wrapped)(last_hidden_state=inputs_embeds)
        self._body.forward = lambda *_, inputs_embeds, **__: type(output)(last_hidden_state=inputs_embeds)
        self.caches = survey.calls
        if not self.caches:
            raise Unservable("it does not use the attention interface")
        self.num_layers = len(self.caches)
        self.held_caches = range(self.num_layers)
        self.traits = [compatibility.FALLBACK, compatibility.NO_DRAFT_LAYER]
        keys = model.config.get_text_config().to_dict()
        hidden = output.last_hidden_state.shape[2]
        self.spec = Sizes(
            vocab_size=expected.shape[1],
            hidden_size=hidden,
            context_length=context_length,
            intermediate_size=2
            * max(int(np.max(keys.get("intermediate_size") or 0)), 4 * hidden),  # nothing here is fused
            top_k=4 * (keys.get("num_experts_per_tok") or 0),
        )
        self._try_out(prompt, expected)
        self.capturable = not (prompt.is_cuda and self._waits_for_device(prompt, places))

    def forward(self, batch: ForwardBatch) -> Residual:
        def overwrite(module: object, ids: object, embedded: Tensor) -> None:
            for first, vectors in batch.embeddings:
                embedded[0, first : first + len(vectors)] = vectors

        step = AttentionCalls(caches=zip(self.caches, map(batch.kv, self.held_caches)))
        # Vectors come in through a hook, since a model with an embedding for each layer needs the ids beside them.
        with self._model.get_input_embeddings().register_forward_hook(overwrite):
            output = self._run(step, batch.positions.long(), input_ids=batch.input_ids[None].long())
        states = output.last_hidden_state[0].to(self.dtype).contiguous()
        return Residual(states if batch.wanted is None else states.index_select(0, batch.wanted))

    def commit(self, caches: Mapping[int, StateCache]) -> None:
        """It has no recurrent blocks."""

    def final_states(self, hidden: Tensor) -> Tensor:
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._model(inputs_embeds=hidden[None], use_cache=False).logits[0].to(self.dtype).contiguous()

    def _run(self, step: AttentionCalls, positions: Tensor, **inputs: Tensor) -> Any:
        # Given no mask, transformers looks for packed sequences in the positions, and waits for the device to do so.
        mask = torch.ones_like(positions, dtype=torch.bool)[None]
        outer = STEP.set(step)
        try:
            return self._run_body(**inputs, position_ids=positions[None], attention_mask=mask, use_cache=False)
        finally:
            STEP.reset(outer)

    def _try_out(self, prompt: Tensor, expected: Tensor) -> None:
        """Catches a model whose tokens meet outside attention, or whose scores have terms that we do not apply."""
        pages: list[Tensor] = []
        for spec in self.caches:
            kv_heads, head_dim = spec.tensors[0].shape
            own = self.embedding.new_zeros(2, 1, kv_heads, TRIAL_PAGE, head_dim, dtype=self.dtype)
            pages.append(own if spec.shares is None else pages[spec.shares])
        found = []
        for ids, end in zip(prompt.int().split(TRIAL), np.cumsum(TRIAL).tolist()):
            positions = torch.arange(end - len(ids), end, dtype=torch.int32, device=prompt.device)
            caches = [self._trial_cache(spec, kv, positions, end) for spec, kv in zip(self.caches, pages)]
            found.append(self.logits(self.forward(ForwardBatch(ids, positions, dict(enumerate(caches)))).total))
        errors = (torch.cat(found).float() - expected.float()).std(1) / expected.float().std(1)
        if not errors[TRIAL[0] :].median() < (1e-3 if self.dtype == torch.float32 else 0.1):
            raise Unservable("on a trial prompt, its logits on paged attention differ from its own")

    def _trial_cache(self, spec: CacheSpec, kv: Tensor, positions: Tensor, end: int) -> KVCache:
        """For one row, whose one page holds `end` tokens after these."""
        assert spec.attention is not None
        kv_heads, head_dim = spec.tensors[0].shape
        variant = AttentionVariant(
            kv.device, self.dtype, self.dtype, spec.attention.heads, kv_heads, head_dim, TRIAL_PAGE
        )
        backend = PortableAttention()
        schedule = backend.planner(variant).plan(np.array([0]), np.array([len(positions)]), np.array([end]), [0])
        ints = partial(torch.tensor, dtype=torch.int32, device=kv.device)
        bounds = ints(schedule.bounds)
        work = WorkList(bounds, ints(schedule.items), ints(schedule.part_starts), positions, ints([[0]]), schedule.size)
        return KVCache(kv[0], kv[1], positions, partial(backend.run, work=work))

    def _waits_for_device(self, prompt: Tensor, places: Tensor) -> bool:
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            self.logits(self._run(AttentionCalls(), places, input_ids=prompt[None]).last_hidden_state[0])
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        return False
