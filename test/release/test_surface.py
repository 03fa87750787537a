"""The public flags, routes and Python signatures, against their snapshot.

Only additions are allowed. After one, run `python test/release/surface.py`, which refuses to drop anything.
"""

import json

import pytest

from release.surface import SNAPSHOT, missing, parameters, surface


def test_what_was_promised_is_there_and_all_that_is_public_is_promised():
    promised, current = json.loads(SNAPSHOT.read_text()), surface()
    assert not missing(promised, current), "a release has promised these: bring them back"
    assert not missing(current, promised), "these become promises: run `python test/release/surface.py`"


@pytest.mark.parametrize(
    "later, breaks",
    [
        (lambda a, b=1, c=2, *, d=3, **more: None, False),
        (lambda a, **more: None, True),
        (lambda a, b=2, **more: None, True),
        (lambda a, c=2, b=1, **more: None, True),
        (lambda a, b=1, *, c, **more: None, True),
        (lambda first, b=1, **more: None, True),
        (lambda a, b=1: None, True),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(later, breaks):
    before, after = ({"f": list(parameters(function))} for function in (lambda a, b=1, **more: None, later))
    assert bool(missing(before, after)) == breaks
