import pytest

from tokenizer_kinds import write_agent_model

# The script is in the last message, so a tool's result can script the answer to it.
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}: {{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "<s>assistant: {{ '<think>' if enable_thinking }}"
)


@pytest.fixture(scope="package")
def script_model(tmp_path_factory):
    """For `Server(..., scripted=True)`, which says what stands between the prompt's last « and »."""
    return write_agent_model(tmp_path_factory.mktemp("scripted"), TEMPLATE)


@pytest.fixture(scope="package")
def tiny_model(tmp_path_factory):
    from checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=32768)
