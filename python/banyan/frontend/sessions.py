"""Sessions: trees of turns, so that a client sends only what is new.

A session holds token ids and no KV. The prefix cache usually still has the KV, and otherwise it is computed again.
"""

import math
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from cachetools import TTLCache

from banyan.frontend.validator import check_size
from banyan.protocol.messages import RequestError

MAX_SESSIONS = 4096
MAX_ID_CHARACTERS = 256  # of a session or a turn
MAX_TURNS = 4096  # in one session
MAX_TOKENS = 1 << 25  # in all sessions together
TURN_COST = 128  # in tokens: what a turn's objects weigh beside its ids
IDLE_SECONDS = 3600.0


@dataclass(frozen=True, eq=False)
class SessionTurn:
    """Its tokens are the first `start` of its parent's, and then its own."""

    parent: "SessionTurn | None"
    start: int
    own: "array[int]"
    num_prompt: int

    @property
    def length(self) -> int:
        return self.start + len(self.own)

    def tokens(self, count: int) -> list[int]:
        """The turn's first `count` tokens, gathered from it and its ancestors."""
        tokens = array("I", [0]) * count
        turn = self
        while True:
            if turn.start < count:
                tokens[turn.start : count] = turn.own[: count - turn.start]
                count = turn.start
            if turn.parent is None:
                return tokens.tolist()
            turn = turn.parent


@dataclass(eq=False)
class Session:
    id: str
    turns: dict[str, SessionTurn] = field(default_factory=dict)  # by rid, each after its parent
    running: set[str] = field(default_factory=set)  # the rids of the turns that have yet to finish
    cost: int = 0


@dataclass(frozen=True)
class Branch:
    """A turn that has yet to finish: which turn it continues, and from which token."""

    session: Session
    rid: str
    parent_rid: str | None
    parent: SessionTurn | None
    start: int  # how many of the parent's tokens it keeps
    replaces: bool  # whether the parent's other descendants are dropped
    same_rid: SessionTurn | None  # the finished turn that had this rid when the request came

    def history(self) -> list[int]:
        return self.parent.tokens(self.start) if self.parent else []


class Sessions:
    """A session leaves the cache only when it is closed or has idled. The limits refuse, and never evict."""

    def __init__(self) -> None:
        self._sessions: TTLCache[str, Session] = TTLCache(
            math.inf, IDLE_SECONDS, time.monotonic, getsizeof=lambda session: session.cost
        )

    def open(self, session_id: str) -> None:
        if session_id in self._sessions:
            raise RequestError(f"The session {session_id!r} is already open.", "session_id", 409)
        if len(self._sessions) >= MAX_SESSIONS:
            raise RequestError(f"There are {MAX_SESSIONS:,} sessions, which is the limit. Close one.", status=429)
        self._sessions[session_id] = Session(session_id)

    def close(self, session_id: str) -> None:
        self._use(session_id, "session_id")
        del self._sessions[session_id]

    def branch(
        self, session_id: str, rid: str, parent_rid: str | None, offset: int, drops_output: bool, replaces: bool
    ) -> Branch:
        """Changes nothing, so a request that is refused or fails leaves its session as it was."""
        session = self._use(session_id, "session_params.id")
        check_size(len(rid), MAX_ID_CHARACTERS, "characters", "rid")
        parent = None
        length = 0
        if parent_rid:
            parent = session.turns.get(parent_rid)
            if parent is None:
                message = f"The session has no finished turn {parent_rid[:MAX_ID_CHARACTERS]!r}."
                raise RequestError(message, "session_params.rid", 404)
            length = parent.num_prompt if drops_output else parent.length
        if not -length <= offset <= length:
            message = f"`session_params.offset` is {offset:,}, and the history has {length:,} tokens."
            raise RequestError(message, "session_params.offset")
        start = offset if offset > 0 else length + offset
        branch = Branch(
            session,
            rid,
            parent_rid=parent_rid,
            parent=parent,
            start=start,
            replaces=replaces,
            same_rid=session.turns.get(rid),
        )
        kept = self._kept(branch)
        if rid in kept:
            raise RequestError(f"The session already has a turn {rid!r}.", "rid", 409)
        if len(kept) >= MAX_TURNS:
            raise RequestError(f"The session has {MAX_TURNS:,} turns, which is the limit.", "session_params.id", 429)
        if self._sessions.currsize >= MAX_TOKENS and len(kept) == len(session.turns):
            raise RequestError(f"Sessions hold {MAX_TOKENS:,} tokens, which is the limit. Close one.", status=429)
        return branch

    @contextmanager
    def hold(self, branch: Branch) -> Iterator[None]:
        """Keeps the branch's rid for it while its turn runs, so that no other turn is lost under the same one."""
        session = branch.session
        rid = branch.rid
        if rid in session.running or session.turns.get(rid) not in (None, branch.same_rid):
            raise RequestError(f"The session already has a turn {rid!r}.", "rid", 409)
        session.running.add(rid)
        try:
            yield
        finally:
            session.running.remove(rid)

    def record(self, branch: Branch, prompt: list[int], output: list[int]) -> None:
        """Adds the finished turn, unless its session or its parent went while it ran."""
        session = branch.session
        if self._sessions.get(session.id) is not session:
            return
        kept = self._kept(branch)
        if branch.parent_rid and kept.get(branch.parent_rid) is not branch.parent:
            return
        own = array("I", prompt[branch.start :] + output)
        kept[branch.rid] = turn = SessionTurn(branch.parent, branch.start, own, len(prompt))
        cost = sum(map(_cost, kept.values())) if branch.replaces else session.cost + _cost(turn)
        session.turns = kept
        session.cost = cost
        self._sessions[session.id] = session  # so that the cache weighs it again

    def _kept(self, branch: Branch) -> dict[str, SessionTurn]:
        """The session's turns, less those that the branch replaces: all that descend from its parent."""
        if not branch.replaces:
            return branch.session.turns
        lineage = {branch.parent}
        kept = {}
        for rid, turn in branch.session.turns.items():
            if turn.parent in lineage:
                lineage.add(turn)
            else:
                kept[rid] = turn
        return kept

    def _use(self, session_id: str, param: str) -> Session:
        session = self._sessions.get(session_id)
        if session is None:
            message = f"There is no session {session_id[:MAX_ID_CHARACTERS]!r}."
            raise RequestError(f"{message} One that idles for {IDLE_SECONDS:,.0f} s is closed.", param, 404)
        self._sessions[session_id] = session  # which starts its idle time afresh
        return session


def _cost(turn: SessionTurn) -> int:
    return TURN_COST + len(turn.own)
