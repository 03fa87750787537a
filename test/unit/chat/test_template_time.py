import pytest

from banyan.chat import template
from banyan.protocol.messages import RequestError

QUADRATIC = (
    "{% macro later(index) %}{% for other in messages[index:] %}{{ other.content }}{% endfor %}{% endmacro %}"
    "{% for message in messages %}{{ later(loop.index) }}{% endfor %}"
)


def test_template_whose_time_grows_with_the_square_of_the_messages_is_stopped(monkeypatch):
    monkeypatch.setattr(template, "RENDER_SECONDS", 0.1)
    quadratic = template.Template(QUADRATIC, {})
    assert quadratic.render([{"content": letter} for letter in "abc"], {}) == "bcc"
    with pytest.raises(RequestError, match="takes over 0.1 s for 20,000 messages"):
        quadratic.render([{"content": ""}] * 20_000, {"_deadline": 1e99})
