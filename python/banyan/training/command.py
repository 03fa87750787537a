"""The stages of a run: check the input, generate, train."""

import contextlib
import hashlib
import shlex
from pathlib import Path
from typing import Any

from banyan.chat.template import load_templates
from banyan.hub.checkpoint import read_model_config
from banyan.settings.config import Config, StartupError, user_path
from banyan.text.tokenizer import Tokenizer
from banyan.training.folder import Folder
from banyan.training.generation import SHORTEST_ANSWER, Generation
from banyan.training.options import TrainOptions
from banyan.training.progress import say
from banyan.training.prompt_file import read_prompts
from banyan.training.samples import Sample, split


def train_draft(config: Config, options: TrainOptions, input_path: Path | None, output_path: Path) -> None:
    if config.model.skip_tokenizer_init:
        raise StartupError("Prompts need a tokenizer. Leave out --skip-tokenizer-init.")
    if options.answer_tokens < SHORTEST_ANSWER:
        raise StartupError(f"--answer-tokens must be at least {SHORTEST_ANSWER}, and is {options.answer_tokens}.")
    model_keys = read_model_config(config.model)
    tokenizer = Tokenizer.load(config.model)
    chat = bool(load_templates(config.chat.chat_template, tokenizer.folder, tokenizer.settings))
    prompts = read_prompts(input_path, config.http.max_body_bytes, chat) if input_path else None
    _check_family(model_keys)
    model = user_path(config.model.model_path)
    run = {
        "--model-path": str(model.resolve()) if model.is_dir() else config.model.model_path,
        "config.json for the model": _digest(model_keys),
        "--input-file": _digest(prompts and [prompt.fields for prompt in prompts]),
    }
    try:
        with contextlib.closing(Folder(output_path, run)) as folder:
            if not folder.has_all_samples:
                with folder.adding_samples() as keep:
                    Generation(options, folder.samples(), keep).run(config, tokenizer, chat, prompts)
            training, held_out = split(folder.samples())
            if not folder.has_all_samples:
                folder.finish_samples()
            say(f"Training on {len(training):,} answers, with {len(held_out):,} held out.")
            _train(config, options, training, held_out, folder)
    except OSError as error:
        raise StartupError(f"Cannot use {error.filename or output_path}: {error.strerror or error}.") from error
    flags = f"--speculative-algorithm EAGLE3 --speculative-draft-model-path {shlex.quote(str(output_path))}"
    say(f"Done. Serve the model with {flags}")


def _check_family(model_keys: dict[str, Any]) -> None:
    """The engine would generate for a model on transformers' code, and only then would training refuse it."""
    from banyan.models.families import find_family  # imports torch

    spec = find_family(model_keys).spec(model_keys)
    if spec.has_cross_attention:
        raise StartupError("This model has cross attention, and takes no draft head. NGRAM can draft for it.")


def _train(
    config: Config, options: TrainOptions, training: list[Sample], held_out: list[Sample], folder: Folder
) -> None:
    import torch  # imported late, so that a fault in the input is reported at once

    from banyan.models.load import load_model
    from banyan.runner.device import choose_device
    from banyan.training.trainer import Trainer

    try:
        target = load_model(config.model, choose_device(config.runner))
        Trainer(target, training, held_out, options, folder).run()
    except torch.OutOfMemoryError as error:
        raise StartupError("The device ran out of memory. Run again with a lower --batch-tokens.") from error


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
