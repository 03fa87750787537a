"""A model that sees, over several processes."""

import pytest

from serving import Server
from transfer.pairs import Pair
from vision.test_image_routes import FRAMES, NATIVE, TALL, WIDE, expected, model  # noqa: F401
from vision_checkpoints import encoded

pytestmark = pytest.mark.slow

FLAGS = "--device", "cpu", "--max-total-tokens", 2048, "--page-size", 4, "--chunked-prefill-size", 16
TEXT = "See <image>, <video> and <image>."
BODY = {"text": TEXT, "image_data": [encoded(WIDE), encoded(TALL)], "video_data": [list(map(encoded, FRAMES))]}


@pytest.mark.parametrize("flag", ["--tp-size", "--pp-size", "--dp-size"])
def test_ranks_stages_and_replicas_give_transformers_answer(flag, model, expected):  # noqa: F811
    answer = expected(TEXT, [WIDE, TALL], FRAMES)[1]
    with Server(model, *FLAGS, "--max-running-requests", 4, flag, 2) as server:
        for _ in range(2):
            replies = server.post("/generate", **BODY, sampling_params=NATIVE | {"n": 3})
            assert [reply["output_ids"] for reply in replies] == [answer] * 3


def test_decode_server_goes_on_from_the_images_of_a_prefill_server(model, expected):  # noqa: F811
    with Pair(model, *FLAGS, "--max-running-requests", 4) as pair:
        assert (
            pair.generate(BODY | {"sampling_params": NATIVE})["output_ids"] == expected(TEXT, [WIDE, TALL], FRAMES)[1]
        )
