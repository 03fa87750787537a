"""Rank 0 repeats the scheduler's calls of plan.Runner to the other ranks, as msgpack.

The protocol's annotations are the wire's types, so a new field or method needs no change here.
"""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, get_type_hints

import msgspec
import numpy as np
import zmq

from banyan.distributed.transfer_votes import TransferVotes
from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import RequestError
from banyan.protocol.plan import Processing, Runner, StepPlan, StepResult, TokenMasks
from banyan.protocol.transfer import Cancel, Transfer, TransferEvent


class _Call(msgspec.Struct, array_like=True):
    method: str
    arguments: msgspec.Raw
    answered: bool


class _Answer(msgspec.Struct, array_like=True):
    value: msgspec.Raw
    refusal: tuple[str, str | None, int] | None = None


def _pack_array(array: Any) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _unpack_array(_: type, packed: Any) -> Any:
    dtype, shape, data = packed
    return np.frombuffer(data, dtype).reshape(shape).copy()


_encode = msgspec.msgpack.Encoder(enc_hook=_pack_array).encode


@functools.cache
def _readers(method: str) -> list[Callable[[msgspec.Raw], Any]]:
    """For a method's arguments, and for what it returns."""
    hints = get_type_hints(getattr(Runner, method))
    returned = hints.pop("return")
    kinds = tuple.__class_getitem__(tuple(hints.values())), returned
    return [msgspec.msgpack.Decoder(kind, dec_hook=_unpack_array).decode for kind in kinds]


class Link:
    """Between rank 0 and one other. A send never blocks."""

    def __init__(self, address: str, listens: bool = False) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
        for option, value in (zmq.SNDHWM, 0), (zmq.RCVHWM, 0), (zmq.LINGER, 0), (zmq.IPV6, "[" in address):
            self._socket.setsockopt(option, value)
        (self._socket.bind if listens else self._socket.connect)(address)
        self.address: str = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.send: Callable[[bytes], object] = self._socket.send
        self.receive: Callable[[], bytes] = self._socket.recv
        self._is_polled = False  # whether the answer to a poll is still to come
        self._events: list[TransferEvent] = []

    def hear(self, method: str) -> Any:
        self.finish_poll()
        return self._read_answer(method)

    def poll_transfers(self, wait: bool) -> list[TransferEvent]:
        """Never blocks without `wait`: it takes the answer to the last poll if that has come, and then asks again."""
        if wait or self._socket.poll(0):
            self.finish_poll()
        if not self._is_polled:
            _tell([self], "poll_transfers", wait, answered=True)
            self._is_polled = True
        if wait:
            self.finish_poll()
        events = self._events
        self._events = []
        return events

    def finish_poll(self) -> None:
        """Waits for the answer to a poll, if one is due. Answers come in the order of their calls."""
        if self._is_polled:
            self._events += self._read_answer("poll_transfers")
            self._is_polled = False

    def _read_answer(self, method: str) -> Any:
        answer = msgspec.msgpack.decode(self.receive(), type=_Answer)
        if answer.refusal:
            message, param, status = answer.refusal
            raise RequestError(message, param=param, status=status)
        return _readers(method)[1](answer.value)


def follow(runner: Runner, link: Link) -> None:
    """Does as rank 0 says, until that sends an empty frame."""
    link.send(_encode(runner.capacity))
    while frame := link.receive():
        call = msgspec.msgpack.decode(frame, type=_Call)
        value = refusal = None
        try:
            value = getattr(runner, call.method)(*_readers(call.method)[0](call.arguments))
        except RequestError as error:
            refusal = error.message, error.param, error.status
        if call.answered:
            link.send(_encode(_Answer(msgspec.Raw(_encode(value)), refusal)))


def common_capacity(own: Capacity, links: list[Link]) -> Capacity:
    """Waits until all ranks are warm. A page has one number on all of them, so the smallest pool sets the size."""
    return functools.reduce(_least, (msgspec.msgpack.decode(link.receive(), type=Capacity) for link in links), own)


def _least(ours: Any, theirs: Any) -> Any:
    if isinstance(ours, msgspec.Struct):
        return type(ours)(*map(_least, msgspec.structs.astuple(ours), msgspec.structs.astuple(theirs)))
    if isinstance(ours, tuple):
        return tuple(map(_least, ours, theirs))
    if isinstance(ours, str):  # such as the reason why one rank has no vision tower
        return ours or theirs
    return min(ours, theirs) if type(ours) is int else ours


def _tell(links: list[Link], method: str, *arguments: Any, answered: bool = False) -> None:
    if links:
        frame = _encode(_Call(method, msgspec.Raw(_encode(arguments)), answered))
        for link in links:
            link.send(frame)


class Broadcast:
    """Implements plan.Runner with all the ranks that serve one scheduler.

    `head` draws the tokens, `beside` are the rest of its stage, and `before` are the earlier stages. If `blocks`, the
    head's steps keep the host busy, so they are put off until their results are due and the earlier stages have work.
    """

    def __init__(
        self, capacity: Capacity, head: Runner | Link, beside: list[Link], before: list[Link], blocks: bool = False
    ) -> None:
        self.capacity = capacity
        self._head = head
        self._beside = beside
        self._before = before
        self._blocks = blocks
        self._put_off: deque[tuple[str, tuple[Any, ...]]] = deque()
        self._links = ([head] if isinstance(head, Link) else []) + beside + before
        self._votes = TransferVotes(ranks=1 + len(beside) + len(before))

    def forward(self, plan: StepPlan) -> None:
        _tell(self._before + self._beside, "forward", plan)
        self._launch("forward", plan)

    def sample(self, masks: TokenMasks | None, processings: Sequence[Processing] = ()) -> None:
        _tell(self._before + self._beside, "sample", None, processings)
        if masks and self._blocks:  # the scheduler reuses their memory before a step that is put off runs
            masks = replace(masks, bits=masks.bits.copy())
        self._launch("sample", masks, processings)

    def collect(self) -> StepResult:
        self._catch_up("sample")
        if isinstance(self._head, Link):
            _tell([self._head], "collect", answered=True)
            result: StepResult = self._head.hear("collect")
        else:
            result = self._head.collect()
        _tell(self._before + self._beside, "collect")
        return result

    def start_transfer(self, transfer: Transfer) -> None:
        _tell(self._links, "start_transfer", transfer)
        if not isinstance(self._head, Link):
            self._head.start_transfer(transfer)

    def poll_transfers(self, wait: bool = False) -> list[TransferEvent]:
        """Each rank moves its own share of a page, so an event counts once all of them have reported it."""
        agreed = []
        for rank in self._head, *self._beside, *self._before:
            for event in rank.poll_transfers(wait):
                if self._votes.is_first_failure(event):  # the other ranks would wait for their peers in vain
                    self.start_transfer(Cancel(event.id))
                agreed += self._votes.add(event)
        return agreed

    def __getattr__(self, method: str) -> Callable[..., Any]:
        """Any other method waits for all ranks. It raises the first refusal, or returns the head's value, of which
        a truth has to hold on all."""
        signature = inspect.signature(getattr(Runner, method))

        def call(*positional: Any, **named: Any) -> Any:
            bound = signature.bind(self, *positional, **named)
            bound.apply_defaults()
            head = self._head
            links = self._links
            arguments = bound.args[1:]
            self._catch_up(None)
            _tell(links, method, *arguments, answered=True)
            waits = [functools.partial(link.hear, method) for link in links]
            if not isinstance(head, Link):
                waits.insert(0, functools.partial(getattr(head, method), *arguments))
            values = []
            refusals = []
            for wait in waits:
                try:
                    values.append(wait())
                except RequestError as refusal:
                    refusals.append(refusal)
            if refusals:
                raise refusals[0]
            return all(values) if isinstance(values[0], bool) else values[0]

        return call

    def _launch(self, method: str, *arguments: Any) -> None:
        if isinstance(self._head, Link):
            _tell([self._head], method, *arguments)
        elif self._blocks:
            self._put_off.append((method, arguments))
        else:
            getattr(self._head, method)(*arguments)

    def _catch_up(self, last: str | None) -> None:
        while self._put_off:
            method, arguments = self._put_off.popleft()
            getattr(self._head, method)(*arguments)
            if method == last:
                return
