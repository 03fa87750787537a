"""One of transformers' causal models, as the runner sees a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from banyan.layers.forward_batch import ForwardBatch, StateCache
from banyan.models.fallback.attention import ATTENTION_NAME, CURRENT_STEP, PagedStep, Survey
from banyan.models.fallback.towers import drop_towers
from banyan.models.fallback.trial import Trial
from banyan.settings import compatibility
from banyan_kernel import Residual


class Unservable(Exception):
    """Says why a model cannot run on paged attention."""


@dataclass(frozen=True)
class Sizes:
    vocab_size: int
    hidden_size: int
    context_length: int
    intermediate_size: int  # this and top_k size the working memory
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
        self._run_decoder = model.get_decoder().forward
        self.dtype = model.dtype
        self.embedding: Tensor = model.get_input_embeddings().weight
        self.traits = [compatibility.FALLBACK, compatibility.NO_DRAFT_LAYER]

        trial = Trial(model)
        prompt = trial.prompt
        positions = torch.arange(len(prompt), device=prompt.device)
        base_output = model.base_model(input_ids=prompt[None], use_cache=False)

        model.set_attn_implementation(ATTENTION_NAME)
        survey = Survey()
        decoder_output = self._decode(survey, prompt, positions)
        if not survey.specs:
            raise Unservable("it does not use the attention interface")
        self.caches = survey.specs
        self.num_layers = len(self.caches)
        self.held_caches = range(self.num_layers)

        # What remains of the model's forward pass is its head, with any scale or cap. The base model is the decoder
        # itself, or in a multimodal class the module around it.
        _bypass(model.base_model, type(base_output))
        _bypass(model.get_decoder(), type(decoder_output))
        drop_towers(model)
        self.weights: list[Tensor] = [weight.detach() for weight in model.parameters() if not weight.is_meta]
        self.spec = _sizes(
            model.config.get_text_config().to_dict(),
            vocab_size=trial.expected.shape[1],
            hidden_size=decoder_output.last_hidden_state.shape[2],
            context_length=context_length,
        )

        if not trial.agrees_with(lambda batch: self.logits(self.forward(batch).total), self.caches):
            raise Unservable("on a trial prompt, its logits on paged attention differ from its own")
        self.capturable = not (prompt.is_cuda and self._waits_for_device(prompt, positions))

    def forward(self, batch: ForwardBatch) -> Residual:
        def overwrite(module: object, ids: object, embedded: Tensor) -> None:
            for first, vectors in batch.embeddings:
                embedded[0, first : first + len(vectors)] = vectors

        step = PagedStep(zip(self.caches, map(batch.kv, self.held_caches)))
        # Vectors come in through a hook, since a model with an embedding for each layer needs the ids beside them.
        with self._model.get_input_embeddings().register_forward_hook(overwrite):
            output = self._decode(step, batch.input_ids.long(), batch.positions.long())
        states = output.last_hidden_state[0].to(self.dtype).contiguous()
        return Residual(states if batch.wanted is None else states.index_select(0, batch.wanted))

    def commit(self, caches: Mapping[int, StateCache]) -> None:
        """It has no recurrent blocks."""

    def final_states(self, hidden: Tensor) -> Tensor:
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        output = self._model(inputs_embeds=hidden[None], use_cache=False)
        return output.logits[0].to(self.dtype).contiguous()

    def _decode(self, step: Survey | PagedStep, input_ids: Tensor, positions: Tensor) -> Any:
        """Runs the decoder on a step's tokens, as one sequence."""
        # Given no mask, transformers looks for packed sequences in the positions, and waits for the device to do so.
        mask = torch.ones_like(positions, dtype=torch.bool)
        outer_step = CURRENT_STEP.set(step)
        try:
            return self._run_decoder(
                input_ids=input_ids[None], position_ids=positions[None], attention_mask=mask[None], use_cache=False
            )
        finally:
            CURRENT_STEP.reset(outer_step)

    def _waits_for_device(self, prompt: Tensor, positions: Tensor) -> bool:
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            self.logits(self._decode(Survey(), prompt, positions).last_hidden_state[0])
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        return False


def _bypass(module: Any, output_type: Any) -> None:
    """From now on the module hands back the states that it is given."""

    def forward(*_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return output_type(last_hidden_state=inputs_embeds)

    module.forward = forward


def _sizes(keys: dict[str, Any], vocab_size: int, hidden_size: int, context_length: int) -> Sizes:
    widest_mlp = int(np.max(keys.get("intermediate_size") or 0))  # it may be a list, with a width for each layer
    # Nothing here is fused, so MLPs and experts take more working memory than a family's do.
    return Sizes(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        context_length=context_length,
        intermediate_size=2 * max(widest_mlp, 4 * hidden_size),
        top_k=4 * (keys.get("num_experts_per_tok") or 0),
    )
