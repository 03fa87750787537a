"""A loaded model, as every API sees it. It knows nothing of HTTP."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from banyan.chat.conversation import Conversation, OutputFormat, Text, ToolResult
from banyan.chat.media import media_of
from banyan.chat.model import ChatModel, ChatPrompt
from banyan.chat.reply import Reply
from banyan.frontend.adapter_names import AdapterNames
from banyan.frontend.encoder_validators import validator_for
from banyan.frontend.job import Job, Options
from banyan.frontend.lanes import BACKGROUND, OBJECT_WEIGHT, Lane, lane_for
from banyan.frontend.media_prompts import attach_media
from banyan.frontend.prompt_encoder import PromptEncoder
from banyan.frontend.sessions import Sessions
from banyan.frontend.tokenizer_manager import TokenizerManager
from banyan.frontend.validator import MAX_COUNTED_TOKENS, MAX_SALT_CHARACTERS, Validator, check_size
from banyan.grammar.builder import GrammarBuilder
from banyan.hub.checkpoint import locate, read_json, read_model_config
from banyan.media.choice import load_vision
from banyan.media.families import VisionFamily, find_vision
from banyan.media.parts import Media
from banyan.process.launch import Processes
from banyan.process.threads import in_daemon_thread
from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import Constraint, RequestError
from banyan.settings.config import Config
from banyan.storage.folder import DataFolder
from banyan.text.tokenizer import Tokenizer, TooManyTokens
from banyan.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from banyan.media.reader import MediaReader

logger = logging.getLogger(__name__)

ENDING_TOKENS = 64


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
    media: "MediaReader | None" = None  # if the model sees
    sessions: Sessions = field(default_factory=Sessions)
    grammars: GrammarBuilder = field(default_factory=GrammarBuilder)
    lane: Lane = lane_for(0)  # for the work that grows with the body of the request being served
    background: bool = False  # its requests yield to all others
    created: int = field(default_factory=lambda: int(time.time()))

    @classmethod
    async def start(cls, config: Config, processes: Processes) -> Self:
        """Loads the front's share while the children load theirs, and returns once all are warm."""

        def load() -> tuple[dict[str, Any], Tokenizer, ChatModel, PromptEncoder, Validator, Capacity, Any]:
            model = read_model_config(config.model)
            tokenizer = Tokenizer.load(config.model)
            vocab_size = (model.get("text_config") or model).get("vocab_size") or tokenizer.backend.get_vocab_size()
            vision = load_vision(config, lambda family: _open_media(family, config, tokenizer))
            chat_model = ChatModel(config.chat, tokenizer, vocab_size)
            encoder = PromptEncoder(tokenizer)
            generation = read_json(locate(config.model.model_path, config.model) / "generation_config.json")
            capacity = processes.wait_ready()
            logger.info("The model runs on %s.", "the CPU" if capacity.device == "cpu" else capacity.device)
            media = vision.loaded
            if reason := capacity.why_text_only or vision.why_text_only:
                logger.warning("The model reads no images. %s", reason)
                media = None
            chat_model.placeholders = media.placeholders if media else None
            if chat_model.findings and capacity.pooling is None:
                chat_model.findings.log()
            validator = validator_for(capacity)(config.chat, capacity, tokenizer.eos_token_ids, generation)
            return model, tokenizer, chat_model, encoder, validator, capacity, media

        loading = asyncio.wrap_future(in_daemon_thread(load, "loader"))
        model, tokenizer, chat_model, encoder, validator, capacity, media = await loading
        manager = TokenizerManager(processes, capacity, encoder, validator, config)
        vocabulary = Vocabulary(tokenizer.backend)
        served = AdapterNames(config), ServedWeights(config.model.model_path, config.http.weight_version)
        data = DataFolder(config.storage)
        return cls(config, manager, chat_model, tokenizer, vocabulary, data, model, *served, media)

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
        else:
            prompt = await self._prepare_rendered(conversation, token_ids)
        constraint = prompt.constrained_by(await self.grammars.build(prompt.grammar) if prompt.grammar else None)
        names = {"prompt": "messages" if token_ids is None else "input_ids"}
        job = Job(
            prompt.text if token_ids is None else token_ids,
            replace(options, is_chat=True, names=names | dict(options.names)),
            add_special_tokens=self._lacks_bos(prompt),
            constraint=constraint,
            marker_ids=prompt.marker_ids,
        )
        if token_ids is None and self.manager.capacity.groups:
            job = replace(job, preamble_tokens=await self._count_preamble(conversation, prompt.text, job))
        if prompt.media:
            [job] = await self.attach_media([job], [prompt.media], ordered=True)
        return Reply(self.manager, await self.manager.prepare([job], self.background), prompt.new_parser)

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
            texts = {"stop": options.stop, "stop_regex": options.stop_regex, "bad_words": options.sampling.bad_words}
            for name, given in (texts | {"prompt": isinstance(job.prompt, str)}).items():
                if given:
                    self.need_tokenizer(options.name(name))
        return Reply(self.manager, await self.manager.prepare(jobs, self.background))

    async def attach_media(
        self, jobs: Sequence[Job], media: Sequence[Sequence[Media | None]], ordered: bool = False
    ) -> list[Job]:
        """The jobs, each with its images in its prompt. `ordered` lists have an entry for each placeholder."""
        if (first := next((each for own in media for each in own if each), None)) is None:
            return list(jobs)
        self.need_tokenizer(first.where)
        if self.media is None:
            raise first.refusal()
        return await attach_media(self.media, self.manager, jobs, media, ordered)

    async def constrain(self, output_format: OutputFormat | None) -> Constraint | None:
        """For a Job."""
        if output_format is None:
            return None
        self.manager.validator.check_task("generate")
        self.need_tokenizer(output_format.param)
        recipe = await self.lane.decode(self.chat_model.constrain, output_format)
        return Constraint(await self.grammars.build(recipe))

    async def tokenize(self, source: str | Conversation, add_special_tokens: bool = True, salt: str = "") -> list[int]:
        """The ids that the model would see, whether or not they fit."""
        text, param = source, "prompt" if isinstance(source, str) else "messages"
        self.need_tokenizer(param)
        check_size(len(salt), MAX_SALT_CHARACTERS, "characters", "cache_salt")
        if not isinstance(text, str):
            prompt = await self._prepare(text)
            text, add_special_tokens = prompt.text, self._lacks_bos(prompt)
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
        backend = self.tokenizer.backend  # a batch is decoded without the GIL
        return (await lane_for(len(token_ids)).run(backend.decode_batch, [token_ids], skip_special_tokens))[0]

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


def _open_media(family: VisionFamily, config: Config, tokenizer: Tokenizer) -> "MediaReader":
    from banyan.media.reader import MediaReader  # PIL and transformers

    return MediaReader(family, config, tokenizer)
