import asyncio
import json

import orjson

from banyan.api.long_lists import PIECE_BYTES, LongLists


def test_pieces_join_to_the_json_of_the_whole_and_few_items_exist_at_a_time():
    long_lists, made = LongLists(), []

    def rows(count):
        for number in range(count):
            made.append(number)
            yield {"text": "\0 and \\u0000", "values": long_lists.defer(range(number % 5), 1000)}

    async def run():
        text = orjson.dumps({"empty": long_lists.defer([], 1), "rows": long_lists.defer(rows(30_000), 10), "end": 1})
        return [(piece, len(made)) async for piece in long_lists.fill(text)]

    pieces, made_by_then = zip(*asyncio.run(run()))
    expected = [{"text": "\0 and \\u0000", "values": list(range(number % 5))} for number in range(30_000)]
    assert json.loads(b"".join(pieces)) == {"empty": [], "rows": expected, "end": 1}
    assert max(map(len, pieces)) < 2 * PIECE_BYTES and made_by_then[0] < 10_000
    assert not long_lists.pending
