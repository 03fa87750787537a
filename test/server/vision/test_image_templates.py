"""Images in chat templates of every kind."""

import subprocess
import sys
from pathlib import Path

import pytest

from banyan.chat.conversation import Conversation, Message, Text, Tool
from banyan.chat.learning.support import learn_support
from banyan.chat.learning.trials import Trials
from banyan.chat.media import Attachments
from banyan.chat.named_formats import SMOLLM2
from banyan.chat.prompt import PromptRenderer
from banyan.chat.template import Template
from banyan.media.parts import Media, Placeholders
from banyan.protocol.messages import RequestError
from serving import ENVIRONMENT

TEMPLATES = Path(__file__).parents[2] / "data" / "templates"
FIRST, SECOND = Media("image", ("a",), "first"), Media("video", ("b",), "second")


def render(source, *blocks, **fields):
    attachments = Attachments(Placeholders("<image>", "<image>", "[{}]"))
    trials = Trials(Template(source, {}))
    prompter = PromptRenderer(trials, learn_support(trials, {}), SMOLLM2)
    text = prompter.render(Conversation([Message("user", list(blocks))], **fields), {}, attachments)
    return text, attachments.media


def test_template_that_knows_images_writes_them_itself():
    source = (TEMPLATES / "smolvlm.jinja").read_text()
    text, media = render(source, FIRST, Text("An <ima"), Text("ge> tag?"), SECOND)
    assert text == "<|im_start|>User:<image>An <image> tag?<image><end_of_utterance>\nAssistant:"
    assert media == [FIRST, None, SECOND]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "smollm2"])
def test_template_for_text_gets_placeholders_as_text(name):
    tools = [Tool("crop", "Crops an <image>.")]
    text, media = render((TEMPLATES / f"{name}.jinja").read_text(), Text("See"), FIRST, Text("here"), tools=tools)
    assert "Crops an <image>." in text and "See[<image>]here" in text
    assert media == [None, FIRST]


def test_template_that_loses_an_image_is_refused():
    with pytest.raises(RequestError, match="does not show all"):
        render("{% for m in messages %}{{ m.content[:20] }}{% endfor %}", Text("word " * 9), FIRST)


def test_front_imports_nothing_for_images_until_a_model_sees():
    check = (
        "import sys, banyan.api.app, banyan.engine; print({'PIL', 'aiohttp', 'torch', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", check], env=ENVIRONMENT, text=True) == "set()\n"
