"""What the HTTP process reads from the checkpoint at start-up, while the scheduler loads the weights."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from banyan.chat.model import ChatModel
from banyan.frontend.encoder_validators import validator_for
from banyan.frontend.prompt_encoder import PromptTokenizer
from banyan.frontend.validator import Validator
from banyan.hub.checkpoint import locate, read_json, read_model_config
from banyan.media.choice import load_vision
from banyan.media.families import VisionFamily
from banyan.process.launch import Processes
from banyan.protocol.capacity import Capacity
from banyan.settings.config import Config
from banyan.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from banyan.media.reader import MediaReader

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedFront:
    model_config: dict[str, Any]  # config.json
    tokenizer: Tokenizer
    chat_model: ChatModel
    encoder: PromptTokenizer
    validator: Validator
    capacity: Capacity
    media: "MediaReader | None"


def load_front(config: Config, processes: Processes) -> LoadedFront:
    """Blocks until the children are warm too, since the validator needs the capacity that they report."""
    model_config = read_model_config(config.model)
    tokenizer = Tokenizer.load(config.model)
    text_config = model_config.get("text_config") or model_config
    vocab_size = text_config.get("vocab_size") or tokenizer.backend.get_vocab_size()
    vision = load_vision(config, lambda family: _open_media(family, config, tokenizer))
    chat_model = ChatModel(config.chat, tokenizer, vocab_size)
    encoder = PromptTokenizer(tokenizer)
    generation_config = read_json(locate(config.model.model_path, config.model) / "generation_config.json")

    capacity = processes.wait_ready()
    logger.info("The model runs on %s.", "the CPU" if capacity.device == "cpu" else capacity.device)
    media = vision.loaded
    if reason := capacity.why_text_only or vision.why_text_only:
        logger.warning("The model reads no images. %s", reason)
        media = None
    chat_model.placeholders = media.placeholders if media else None
    if chat_model.findings and capacity.pooling is None:
        chat_model.findings.log()
    validator_class = validator_for(capacity)
    return LoadedFront(
        model_config=model_config,
        tokenizer=tokenizer,
        chat_model=chat_model,
        encoder=encoder,
        validator=validator_class(config.chat, capacity, tokenizer.eos_token_ids, generation_config),
        capacity=capacity,
        media=media,
    )


def _open_media(family: VisionFamily, config: Config, tokenizer: Tokenizer) -> "MediaReader":
    from banyan.media.reader import MediaReader  # it imports PIL and transformers, which a text model does not need

    return MediaReader(family, config, tokenizer)
