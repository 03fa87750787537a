"""The first part of a step: the model's forward pass, replayed from a graph where one fits."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import banyan_kernel
from banyan.distributed.groups import ParallelContext
from banyan.layers.forward_batch import ForwardBatch, LayerCache
from banyan.models.interface import Model
from banyan.runner.batch import Rows, Shape, StepBuffer
from banyan.runner.caches.groups import CacheGroups
from banyan.runner.graphs import Graphs
from banyan.runner.inputs.interface import StepInput
from banyan.runner.limits import Limits
from banyan.runner.outputs.interface import StepOutput
from banyan.runner.slots import SlotTable
from banyan.runner.step import Launch, Step
from banyan_kernel import Residual
from banyan_kernel.attention.worklist import WorkSize
from banyan_kernel.state_rows import SHORT_ROW

# A recurrent layer has several kernels for prompts, which cost a decoding step time even when they find no work. So
# graphs of up to DECODE_TOKENS leave them out. A small step with a prompt is padded to a multiple of PROMPT_PADDING.
DECODE_TOKENS = 256
PROMPT_PADDING = 64


@dataclass
class ForwardPass:
    """Updates the caches, and hands the final states to the output."""

    model: Model
    slots: SlotTable
    buffer: StepBuffer
    inputs: Sequence[StepInput]
    groups: CacheGroups
    output: StepOutput
    limits: Limits
    parallel: ParallelContext
    has_adapters: bool

    def __post_init__(self) -> None:
        self.graphs = Graphs(self._launch, self.model.embedding.device)

    def shapes(self, token_counts: list[int]) -> list[Shape]:
        """What to capture, cheapest first. Adapters have graphs of their own, so other steps pay nothing for them."""
        shapes = []
        for tokens in token_counts:
            for shape in self._usual_shapes(tokens):
                shapes.append(shape)
                if self.has_adapters:
                    shapes.append(shape._replace(adapted=True))
        return shapes

    def warm_up(self, shape: Shape) -> None:
        """Runs nothing but padding, which compiles the shape's kernels."""
        for step_input in self.inputs:
            step_input.warm_up(shape.tokens)
        self._prepare_padding([shape.tokens])
        self.buffer.fill(Rows.none(), shape, schedules={})
        self._launch(shape)

    def capture(self, token_counts: list[int]) -> None:
        self._prepare_padding(token_counts)
        self.graphs.capture(self.shapes(token_counts), "Capturing the model")

    def run(self, step: Step) -> tuple[int, Residual | None]:
        """Returns the padded count of tokens, and if the step ran eagerly, their final states."""
        if step.plan.slots:
            self.slots.apply(step.plan)
            for step_input in self.inputs:
                step_input.prepare(step)
            for group in self.groups.all:
                group.prepare(step)
            self.output.prepare(step)
            self.slots.flush()

        needed = self._needed_shape(step)
        captured = None if step.eager else self.graphs.fit(needed)
        step.graph_tokens = captured.tokens if captured else None
        self.buffer.fill(step.rows, captured or needed, step.schedules, step.sections)
        for work in step.before_launch:
            work(step)
        if captured is None:
            return needed.tokens, self._launch(needed, step)
        self.graphs.run(captured)
        return captured.tokens, None

    def _usual_shapes(self, tokens: int) -> list[Shape]:
        shapes = self.buffer.usual_shapes(tokens, min(tokens, self.limits.rows))
        if not self.groups.states or tokens <= SHORT_ROW:
            return shapes
        with_prompts = [shape._replace(long_rows=True) for shape in shapes]
        if tokens > DECODE_TOKENS:
            return with_prompts
        is_largest = tokens in (self.limits.captured_tokens, self.limits.tokens)
        if is_largest or tokens % PROMPT_PADDING == 0:
            return [*shapes, with_prompts[-1]]
        return shapes

    def _needed_shape(self, step: Step) -> Shape:
        shape = self.buffer.shape_of(step.rows, step.schedules)
        shape = shape._replace(adapted=step.adapted, long_rows=step.long_rows)
        if not self.limits.captures_prefill and shape.tokens > step.rows.logits:
            step.eager = True
        if self.parallel.peers.size == 1:
            return shape
        # Ranks that have other rows launch the same shape, in a graph or not.
        sizes = [number for size in shape.work for number in size]
        eager, long_rows, tokens, *sizes = self.parallel.hosts.most([step.eager, shape.long_rows, shape.tokens, *sizes])
        step.eager = bool(eager)
        fields = len(WorkSize._fields)
        work = [WorkSize(*sizes[first : first + fields]) for first in range(0, len(sizes), fields)]
        return Shape(tokens, tuple(work), long_rows=bool(long_rows))

    def _prepare_padding(self, token_counts: list[int]) -> None:
        for group in self.groups.attention:
            for tokens in token_counts:
                group.kernel.prepare_padding(tokens)

    def _launch(self, shape: Shape, step: Step | None = None) -> Residual:
        """`step` is None in a graph."""
        inputs = self.buffer.inputs(shape)
        tokens = banyan_kernel.prepare_tokens(self.slots.device, inputs.token_slots, inputs.offsets, inputs.nodes)
        taps = {layer: tapped[: shape.tokens] for layer, tapped in self.output.taps.items()}
        logit_tokens = inputs.logit_tokens[: shape.tokens]
        # The last layer may drop the tokens that need no logits.
        wants_all = self.model.num_layers in taps or (step is not None and step.keeps_stream)
        narrows = self.parallel.narrows and len(logit_tokens) < shape.tokens and not wants_all
        wanted = logit_tokens if narrows else None

        with ExitStack() as scope:
            skips = tokens.skips if self.limits.branches else None
            launch = Launch(shape, inputs, self.slots.device, tokens, skips, wanted, step, scope)
            caches: dict[int, LayerCache] = {}
            for group in self.groups.all:
                caches.update(group.bind(launch))
            embeddings = step.embeddings if step else ()
            batch = ForwardBatch(tokens.ids, tokens.positions, caches, wanted, taps, embeddings)
            for step_input in self.inputs:
                batch = step_input.bind(batch, launch)
            stream = self.model.forward(batch)
        self.output.take(stream, launch)
        return stream
