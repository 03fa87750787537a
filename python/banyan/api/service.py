"""A loaded model, as every API sees it. It knows nothing of HTTP."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from banyan.api.loading import load_front
from banyan.chat.conversation import Conversation, OutputFormat, Text, ToolResult
from banyan.chat.media import media_of
from banyan.chat.model import ChatModel, ChatPrompt
from banyan.chat.reply import Reply
from banyan.frontend.adapter_names import AdapterNames
from banyan.frontend.job import Job, Options
from banyan.frontend.lanes import BACKGROUND, OBJECT_WEIGHT, Lane, lane_for
from banyan.frontend.media_prompts import attach_media
from banyan.frontend.sessions import Sessions
from banyan.frontend.tokenizer_manager import TokenizerManager
from banyan.frontend.validator import MAX_COUNTED_TOKENS, MAX_SALT_CHARACTERS, check_size
from banyan.grammar.builder import GrammarBuilder
from banyan.media.families import find_vision
from banyan.media.parts import Media
from banyan.process.launch import Processes
from banyan.process.threads import in_daemon_thread
from banyan.protocol.messages import Constraint, RequestError
from banyan.settings.config import Config
from banyan.storage.folder import DataFolder
from banyan.text.tokenizer import Tokenizer, TooManyTokens
from banyan.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from banyan.media.reader import MediaReader


ENDING_TOKENS = 64  # of a prompt that the client has rendered, which are read to tell where the reply begins


@dataclass
class ServedWeights:
    """As the scheduler last confirmed."""

    path: str
    version: str
    released: list[str] = field(default_factory=list)  # parts of the device's memory


@dataclass(frozen=True)
class Service:
    config: Config
    manager: TokenizerManager
    chat_model: ChatModel
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    data: DataFolder
    model_config: dict[str, Any]  # config.json
    adapters: AdapterNames
    weights: ServedWeights
    media: "MediaReader | None" = None  # if the model reads images
    sessions: Sessions = field(default_factory=Sessions)
    grammars: GrammarBuilder = field(default_factory=GrammarBuilder)
    lane: Lane = lane_for(0)  # for the work that grows with the body of the request being served
    background: bool = False  # its requests yield to all others
    created: int = field(default_factory=lambda: int(time.time()))

    @classmethod
    async def start(cls, config: Config, processes: Processes) -> Self:
        """Loads the front's share while the children load theirs, and returns once all are warm."""
        loading = in_daemon_thread(lambda: load_front(config, processes), "loader")
        loaded = await asyncio.wrap_future(loading)
        return cls(
            config=config,
            manager=TokenizerManager(processes, loaded.capacity, loaded.encoder, loaded.validator, config),
            chat_model=loaded.chat_model,
            tokenizer=loaded.tokenizer,
            vocabulary=Vocabulary(loaded.tokenizer.backend),
            data=DataFolder(config.storage),
            model_config=loaded.model_config,
            adapters=AdapterNames(config),
            weights=ServedWeights(config.model.model_path, config.http.weight_version),
            media=loaded.media,
        )

    @property
    def model_name(self) -> str:
        return self.config.model_names[0]

    @property
    def is_paused(self) -> bool:
        return self.manager.paused or bool(self.weights.released)

    def name_for(self, reply: Reply) -> str:
        """The `model` of a reply."""
        return reply.choices[0].request.adapter or self.model_name

    def in_background(self) -> Self:
        return replace(self, background=True, lane=BACKGROUND)

    def in_lane(self, lane: Lane) -> Self:
        return self if lane is self.lane else replace(self, lane=lane)

    def need_tokenizer(self, param: str) -> None:
        if self.config.model.skip_tokenizer_init:
            raise RequestError(f"`{param}` needs a tokenizer, and the server has --skip-tokenizer-init.", param)

    async def chat(self, conversation: Conversation, options: Options, token_ids: list[int] | None = None) -> Reply:
        """A reply whose choices have events. `token_ids` are a prompt that the client has rendered itself."""
        self.manager.validator.check_chat()
        self.need_tokenizer(options.names.get("prompt", "messages"))
        if token_ids is None:
            prompt = await self._prepare(conversation)
            names = {"prompt": "messages"}
        else:
            prompt = await self._prepare_rendered(conversation, token_ids)
            names = {"prompt": "input_ids"}
        grammar = await self.grammars.build(prompt.grammar) if prompt.grammar else None
        job = Job(
            prompt.text if token_ids is None else token_ids,
            replace(options, is_chat=True, names=names | dict(options.names)),
            add_special_tokens=self._lacks_bos(prompt),
            constraint=prompt.constrained_by(grammar),
            marker_ids=prompt.marker_ids,
            call_token_ids=prompt.call_token_ids,
        )
        if token_ids is None and self.manager.capacity.groups:
            job = replace(job, preamble_tokens=await self._count_preamble(conversation, prompt.text, job))
        if prompt.media:
            [job] = await self.attach_media([job], [prompt.media], ordered=True)
        requests = await self.manager.prepare([job], self.background)
        return Reply(self.manager, requests, prompt.new_parser)

    async def _count_preamble(self, conversation: Conversation, rendered: str, job: Job) -> int:
        """The tokens before the first user message, less the last, which may merge with that message's text."""
        preamble = conversation.preamble(rendered)
        limit = self.manager.capacity.max_request_tokens
        try:
            token_ids = await self.manager.encoder.encode(
                preamble, job.add_special_tokens, job.options.cache_salt, limit
            )
        except TooManyTokens:  # the whole prompt is then refused, in better words
            return 0
        return max(0, len(token_ids) - 1)

    async def complete(self, jobs: Sequence[Job]) -> Reply:
        """A reply to raw prompts, whose choices have text alone."""
        for job in jobs:
            options = job.options
            text_fields = {
                "stop": options.stop,
                "stop_regex": options.stop_regex,
                "bad_words": options.sampling.bad_words,
                "prompt": isinstance(job.prompt, str),
            }
            for name, has_text in text_fields.items():
                if has_text:
                    self.need_tokenizer(options.name(name))
        return Reply(self.manager, await self.manager.prepare(jobs, self.background))

    async def attach_media(
        self, jobs: Sequence[Job], media: Sequence[Sequence[Media | None]], ordered: bool = False
    ) -> list[Job]:
        """The jobs, each with its images in its prompt. `ordered` lists have an entry for each placeholder."""
        first = next((each for own in media for each in own if each), None)
        if first is None:
            return list(jobs)
        self.need_tokenizer(first.where)
        if self.media is None:
            raise first.refusal()
        return await attach_media(self.media, self.manager, jobs, media, ordered)

    async def constrain(self, output_format: OutputFormat | None) -> Constraint | None:
        """Compiles a raw prompt's structured output into its Job's constraint."""
        if output_format is None:
            return None
        self.manager.validator.check_task("generate")
        self.need_tokenizer(output_format.param)
        recipe = await self.lane.run_or_inline(self.chat_model.constrain, output_format)
        return Constraint(await self.grammars.build(recipe))

    async def tokenize(self, source: str | Conversation, add_special_tokens: bool = True, salt: str = "") -> list[int]:
        """The ids that the model would see, whether or not they fit."""
        text = source
        param = "prompt" if isinstance(source, str) else "messages"
        self.need_tokenizer(param)
        check_size(len(salt), MAX_SALT_CHARACTERS, "characters", "cache_salt")
        if not isinstance(text, str):
            prompt = await self._prepare(text)
            text = prompt.text
            add_special_tokens = self._lacks_bos(prompt)
            if prompt.media:
                job = Job(text, Options(cache_salt=salt, names={"prompt": param}), add_special_tokens)
                [job] = await self.attach_media([job], [prompt.media], ordered=True)
                assert isinstance(job.prompt, list)
                return job.prompt
        try:
            return await self.manager.encoder.encode(text, add_special_tokens, salt, MAX_COUNTED_TOKENS)
        except TooManyTokens:
            message = f"`{param}` has more than {MAX_COUNTED_TOKENS:,} tokens."
            raise RequestError(message, param, code="context_length_exceeded") from None

    async def detokenize(self, token_ids: list[int], skip_special_tokens: bool = True) -> str:
        decode_batch = self.tokenizer.backend.decode_batch  # unlike `decode`, it releases the GIL
        [text] = await lane_for(len(token_ids)).run(decode_batch, [token_ids], skip_special_tokens)
        return text

    async def _prepare(self, conversation: Conversation) -> ChatPrompt:
        blocks = [block for message in conversation.messages for block in message.blocks]
        characters = sum(len(block.text) for block in blocks if isinstance(block, Text | ToolResult))
        lane = self.lane.at_least(characters + OBJECT_WEIGHT * len(blocks))
        return await lane.run(self.chat_model.prepare, conversation)

    async def _prepare_rendered(self, conversation: Conversation, token_ids: list[int]) -> ChatPrompt:
        """The prompt's last tokens tell where the reply begins, such as inside the reasoning."""
        last_ids = token_ids[-ENDING_TOKENS:]
        self.manager.validator.check_token_ids(last_ids, "input_ids")
        ending = await self.detokenize(last_ids, skip_special_tokens=False)
        if media_of(conversation.messages):
            raise RequestError("`input_ids` cannot go with images. Use /generate, with `image_data`.", "input_ids")
        prompt = await self.lane.run(self.chat_model.prepare, conversation, ending)
        if prompt.text != ending:
            raise RequestError("With a reasoning budget, `input_ids` must end by opening the reasoning.", "input_ids")
        return prompt

    def _lacks_bos(self, prompt: ChatPrompt) -> bool:
        """A text model's template writes its own. LLaVA's leaves it to the tokenizer."""
        bos_token = self.tokenizer.settings.get("bos_token") or ""
        return find_vision(self.model_config) is not None and not prompt.text.startswith(bos_token)
