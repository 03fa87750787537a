import pytest

from serving import SMOL, Server
from tokenizer_kinds import write_agent_model

# With `mirror`, the whole prompt is the script, so the reply shows what the model was given.
TEMPLATE = (
    "{{ '«' if mirror }}{% for t in tools or [] %}TOOL {{ t.function | tojson }}|{% endfor %}"
    "{% for m in messages %}{{ m.role }}{{ ' ' + m.tool_call_id if m.tool_call_id }}: "
    "{{ '(' + m.reasoning_content + ')' if m.reasoning_content }}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}[{{ c.id }} {{ c.function.name }} {{ c.function.arguments | tojson }}]"
    "{% endfor %}|{% endfor %}{{ 'assistant:' if add_generation_prompt }}{{ reasoning_effort }}"
    "{{ '»' if mirror }}{{ '<think>' if enable_thinking and not mirror }}"
)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """It says what stands between « and » in the prompt."""
    model = write_agent_model(tmp_path_factory.mktemp("scripted"), TEMPLATE)
    with Server(model, "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3", scripted=True) as server:
        yield server


@pytest.fixture(scope="package")
def smol():
    with Server(SMOL, "--context-length", 1024, "--max-total-tokens", 8192) as server:
        yield server
