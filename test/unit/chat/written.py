"""What a model writes for some calls, taken from its template and from nothing that Banyan learns."""

import functools
import json
import re
from os.path import commonprefix

from banyan.chat.template import Template
from banyan.protocol.messages import RequestError
from chat.support import template_source

TURN_ENDS = """
    </s> <|im_end|> <|eot_id|> <|eot|> <|call|> <|tool_response> <turn|> <｜end▁of▁sentence｜> <|observation|>
    </assistant> <|content_model_end_sampling|> <|stop|>
"""
TURN_END = re.compile("|".join(map(re.escape, TURN_ENDS.split())))


@functools.cache
def compiled(template):
    return Template(template_source(template), {"bos_token": "<s>", "eos_token": "</s>"})


def written(template, tools, calls):
    """The text that follows the generation prompt, or None if the template does not write these calls."""
    template = compiled(template)
    functions = [{"name": tool.name, "description": "", "parameters": tool.parameters} for tool in tools]
    variables = {"tools": [{"type": "function", "function": function} for function in functions]}
    user = {"role": "user", "content": "Go."}

    def after_user(messages, **others):
        return template.render([user, *messages], variables | others).partition("Go.")[2]

    for as_text, content in (False, None), (False, ""), (True, None), (True, ""):
        made = []
        for number, call in enumerate(calls):
            arguments = json.dumps(call["arguments"], ensure_ascii=False) if as_text else call["arguments"]
            made.append({"id": f"call0000{number}", "type": "function", "function": call | {"arguments": arguments}})
        try:
            prompt = after_user([], add_generation_prompt=True)
            text = after_user([{"role": "assistant", "content": content, "tool_calls": made, "reasoning_content": ""}])
        except RequestError:
            continue
        if all(call["name"] in text for call in calls) and "None" not in text.partition(calls[0]["name"])[0]:
            shared = re.sub(r"<[^<>]*$", "", commonprefix([prompt, text]))
            text = TURN_END.split(text.removeprefix(shared))[0]
            return re.sub(r"^\s*(<think>)?\s*</think>", "", text)
    return None


def closing_reasoning(prompt):
    """What a model writes first if its prompt has opened the reasoning."""
    return "</think>" if prompt.text.rstrip().endswith("<think>") else ""
