"""Which step inputs a model has. It launches nothing for the others."""

from banyan.distributed.groups import ParallelContext
from banyan.runner.caches.groups import CacheGroups
from banyan.runner.inputs.bidirectional import BidirectionalImages
from banyan.runner.inputs.embeddings import ImageEmbeddings, PromptEmbeddings
from banyan.runner.inputs.encoder_kv import ImageEncoder, PromptEncoder
from banyan.runner.inputs.interface import StepInput
from banyan.runner.inputs.lora import LoraInput
from banyan.runner.inputs.mrope import Mrope, pair_axes
from banyan.runner.inputs.relay import RelayInput
from banyan.runner.inputs.segments import Segments
from banyan.runner.loaded import LoadedModel


def step_inputs(
    loaded: LoadedModel,
    adapters: LoraInput | None,
    groups: CacheGroups,
    parallel: ParallelContext,
) -> list[StepInput]:
    model = loaded.model
    limits = loaded.limits
    pool = groups.pool
    slots = groups.slots
    buffer = groups.buffer
    vision = loaded.vision
    encoder = model.cross_encoder
    inputs: list[StepInput] = []
    if adapters:
        inputs.append(adapters)
    if encoder and encoder.about:
        inputs.append(PromptEncoder(encoder, groups, limits))
    elif encoder and vision:
        inputs.append(ImageEncoder(model, vision, groups))
    elif vision:
        inputs.append(ImageEmbeddings(vision, model.spec.hidden_size))
    inputs.append(PromptEmbeddings(model.spec.hidden_size, pool.device))
    if vision and vision.tower.layout.rope_sections:
        assert model.rope is not None
        layout = vision.tower.layout
        axes = pair_axes(layout.rope_sections, model.rope.head_dim // 2, layout.interleaves_rope)
        inputs.append(Mrope(model.rope, model.spec.context_length, axes, slots))
    if limits.whole_image_tokens:
        inputs.append(BidirectionalImages(model, groups))
    if model.reads_segments:
        inputs.append(Segments(buffer, limits.tokens))
    if not parallel.embeds:
        inputs.append(RelayInput(model, parallel.stages, limits.tokens))
    return inputs
