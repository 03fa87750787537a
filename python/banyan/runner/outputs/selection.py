"""Which output a runner has."""

from banyan.distributed.groups import ParallelContext
from banyan.runner import flashinfer
from banyan.runner.batch import Shape
from banyan.runner.caches.groups import CacheGroups
from banyan.runner.inputs.lora import LoraInput
from banyan.runner.loaded import LoadedModel
from banyan.runner.outputs.drafting import DraftPass, DraftSource
from banyan.runner.outputs.interface import StepOutput
from banyan.runner.outputs.pooler import PooledOutput
from banyan.runner.outputs.processors import Processors
from banyan.runner.outputs.sampler import Sampler
from banyan.runner.outputs.stage import StageOutput
from banyan.runner.outputs.tokens import TokenOutput
from banyan.settings.config import Config


def step_output(
    config: Config,
    loaded: LoadedModel,
    adapters: LoraInput | None,
    processors: Processors,
    groups: CacheGroups,
    parallel: ParallelContext,
) -> StepOutput:
    """Comes after the step buffer has all its sections, since the sampler keeps views of it."""
    model = loaded.model
    limits = loaded.limits
    pool = groups.pool
    slots = groups.slots
    buffer = groups.buffer
    if loaded.model.pooling:
        return PooledOutput(loaded.model, loaded.model.pooling, slots, limits)
    if not parallel.samples:
        return StageOutput(model, slots, parallel.stages, limits.tokens)

    truncate = None
    if config.runner.sampling_backend == "flashinfer":
        flashinfer.prepare_truncate(pool.device)
        truncate = flashinfer.truncate
    sampler = Sampler(model, slots.device, buffer.inputs(Shape(limits.tokens)), truncate, parallel.attention)
    drafts = None
    if loaded.speculation.trees:
        source = DraftSource.of(loaded.speculation, groups, limits)
        drafts = DraftPass(source, groups.all, slots, buffer, sampler, parallel.attention)
    return TokenOutput(model, slots, sampler, drafts, processors, adapters)
