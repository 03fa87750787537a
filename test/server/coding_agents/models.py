"""Tiny checkpoints on published chat templates, and replies written as each template's model writes them."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from serving import ROOT, SMOL


@dataclass(frozen=True)
class Dialect:
    tokens: str  # the template's own, between spaces
    cue: str  # the token that tells the model to reason, at either end of a prompt
    thought: str  # a format, as `answer` is
    answer: str
    call: Callable[[str, dict], str]
    between_calls: str | None  # None if a reply holds only one
    after_answer: str
    after_calls: str


def _value(value):
    return value if isinstance(value, str) else json.dumps(value)


def _qwen(name, arguments):
    pairs = "".join(f"<parameter={key}>\n{_value(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{pairs}</function>\n</tool_call>"


def _glm(name, arguments):
    pairs = (f"<arg_key>{key}</arg_key><arg_value>{_value(value)}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


def _gemma(name, arguments):
    def quoted(value):
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)

    pairs = ",".join(f"{key}:{quoted(value)}" for key, value in sorted(arguments.items()))
    return f"<|tool_call>call:{name}{{{pairs}}}<tool_call|>"


def _harmony(name, arguments):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json.dumps(arguments)}"


DIALECTS = {
    "qwen3_8": Dialect(
        tokens="<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
        cue="<think>",
        thought="{}\n</think>\n\n",
        answer="{}",
        call=_qwen,
        between_calls="\n",
        after_answer="<|im_end|>",
        after_calls="<|im_end|>",
    ),
    "gemma4": Dialect(
        tokens="<|turn> <turn|> <|think|> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> "
        '<|tool_response> <tool_response|> <|"|>',
        cue="<|think|>",
        thought="<|channel>thought\n{}\n<channel|>",
        answer="{}",
        call=_gemma,
        between_calls="",
        after_answer="<turn|>",
        after_calls="<|tool_response>",
    ),
    "gptoss": Dialect(
        tokens="<|start|> <|channel|> <|message|> <|constrain|> <|end|> <|call|> <|return|>",
        cue="<|start|>",
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
        call=_harmony,
        between_calls=None,
        after_answer="<|return|>",
        after_calls="<|call|>",
    ),
    "glm4_7": Dialect(
        tokens="[gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> <think> </think> <tool_call> "
        "</tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <tool_response> </tool_response>",
        cue="<think>",
        thought="{}</think>",
        answer="{}",
        call=_glm,
        between_calls="",
        after_answer="<|user|>",
        after_calls="<|observation|>",
    ),
}


def write_model(folder, template, context):
    """One random layer, with a real vocabulary so that prompts have their real sizes."""
    from checkpoints import write_checkpoint

    dialect = DIALECTS[template]
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    for token in dialect.tokens.split():
        add = tokenizer.add_special_tokens if re.search(r"[|\[]", token) else tokenizer.add_tokens
        add([token])
    write_checkpoint(
        folder,
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        max_position_embeddings=context,
        eos_token_id=[tokenizer.token_to_id(token) for token in (dialect.after_answer, dialect.after_calls)],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<|endoftext|>", "eos_token": dialect.after_answer}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text((ROOT / f"test/data/templates/{template}.jinja").read_text())
    return folder
