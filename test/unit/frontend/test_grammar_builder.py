import asyncio
import threading

import pytest

from banyan.grammar.builder import THREADS, GrammarBuilder, Recipe
from banyan.grammar.checker import SlowGrammar
from banyan.protocol.messages import RequestError


class Kitchen:
    """Makes recipes that count their builds. A slow one blocks until `release` is set."""

    def __init__(self):
        self.built, self.release = [], threading.Event()

    def recipe(self, name, slow=False, error=None, gives_up=False):
        def build(quick):
            if quick and gives_up:
                raise SlowGrammar
            self.built.append(name)
            assert not slow or self.release.wait(30)
            if error:
                raise error
            return name

        return Recipe.of(name, build, "schema")


def test_requests_with_the_same_new_schema_share_one_build_and_hold_no_thread():
    async def run(kitchen, builder):
        waiting = [asyncio.create_task(builder.build(kitchen.recipe("slow", slow=True))) for _ in range(64)]
        await asyncio.sleep(0)
        waiting.pop(0).cancel()
        assert await builder.build(kitchen.recipe("quick")) == "quick"
        assert not any(task.done() for task in waiting)
        kitchen.release.set()
        assert await asyncio.gather(*waiting) == ["slow"] * 63
        assert sorted(kitchen.built) == ["quick", "slow"]

    asyncio.run(run(Kitchen(), GrammarBuilder()))


def test_cached_grammar_waits_for_no_thread_and_a_build_that_nobody_wants_is_dropped():
    async def run(kitchen, builder):
        await builder.build(kitchen.recipe("cached"))
        busy = [asyncio.create_task(builder.build(kitchen.recipe(str(i), slow=True))) for i in range(THREADS)]
        left = asyncio.create_task(builder.build(kitchen.recipe("left")))
        await asyncio.sleep(0)
        left.cancel()
        await asyncio.wait([left])
        assert await builder.build(kitchen.recipe("cached")) == "cached"
        kitchen.release.set()
        await asyncio.gather(*busy, builder.build(kitchen.recipe("later")))
        assert "left" not in kitchen.built
        assert await builder.build(kitchen.recipe("left")) == "left"

    asyncio.run(run(Kitchen(), GrammarBuilder()))


def test_grammars_that_outlast_their_quick_attempt_delay_only_one_another():
    async def run(kitchen, builder):
        names = [str(number) for number in range(4 * THREADS)]
        slow = [asyncio.create_task(builder.build(kitchen.recipe(name, slow=True, gives_up=True))) for name in names]
        await asyncio.sleep(0)
        assert await builder.build(kitchen.recipe("quick")) == "quick"
        assert not any(task.done() for task in slow)
        kitchen.release.set()
        assert await asyncio.gather(*slow) == names
        assert await builder.build(kitchen.recipe("0", gives_up=True)) == "0"
        assert sorted(kitchen.built) == sorted([*names, "quick"])

    asyncio.run(run(Kitchen(), GrammarBuilder()))


@pytest.mark.parametrize(("error", "builds"), [(RequestError("No.", "schema"), 1), (OSError("No."), 2)])
def test_refusal_is_remembered_and_a_failure_is_tried_again(error, builds):
    async def run(kitchen, builder):
        for _ in range(2):
            with pytest.raises(type(error), match="No."):
                await builder.build(kitchen.recipe("bad", error=error))
        assert len(kitchen.built) == builds

    asyncio.run(run(Kitchen(), GrammarBuilder()))
