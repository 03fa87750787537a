"""Rank 0 repeats the scheduler's calls of plan.Runner to the other ranks, as msgpack.

The protocol's annotations are the wire's types, so a new field or method needs no change here.
"""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_type_hints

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
    answered: bool  # whether rank 0 waits for a result


class _Result(msgspec.Struct, array_like=True):
    value: msgspec.Raw
    refusal: tuple[str, str | None, int] | None = None


def _pack_array(array: Any) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _unpack_array(_: type, packed: Any) -> Any:
    dtype, shape, data = packed
    return np.frombuffer(data, dtype).reshape(shape).copy()


_encode = msgspec.msgpack.Encoder(enc_hook=_pack_array).encode


class _Decoders(NamedTuple):
    arguments: Callable[[msgspec.Raw], Any]
    result: Callable[[msgspec.Raw], Any]


@functools.cache
def _decoders(method: str) -> _Decoders:
    """Made from the annotations of the method in plan.Runner."""
    hints = get_type_hints(getattr(Runner, method))
    result_type = hints.pop("return")
    arguments_type = tuple.__class_getitem__(tuple(hints.values()))
    return _Decoders(
        msgspec.msgpack.Decoder(arguments_type, dec_hook=_unpack_array).decode,
        msgspec.msgpack.Decoder(result_type, dec_hook=_unpack_array).decode,
    )


class RankLink:
    """The socket between rank 0 and one other rank. A send never blocks."""

    def __init__(self, address: str, listens: bool = False) -> None:
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
        for option, value in (zmq.SNDHWM, 0), (zmq.RCVHWM, 0), (zmq.LINGER, 0), (zmq.IPV6, "[" in address):
            self._socket.setsockopt(option, value)
        if listens:
            self._socket.bind(address)
        else:
            self._socket.connect(address)
        self.address: str = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.send: Callable[[bytes], object] = self._socket.send
        self.receive: Callable[[], bytes] = self._socket.recv
        self._is_polled = False  # whether the answer to a poll is still to come
        self._events: list[TransferEvent] = []

    def receive_result(self, method: str) -> Any:
        self.finish_poll()
        return self._read_result(method)

    def poll_transfers(self, wait: bool) -> list[TransferEvent]:
        """Never blocks without `wait`: it takes the answer to the last poll if that has come, and then asks again."""
        if wait or self._socket.poll(0):
            self.finish_poll()
        if not self._is_polled:
            _send_call([self], "poll_transfers", wait, answered=True)
            self._is_polled = True
        if wait:
            self.finish_poll()
        events = self._events
        self._events = []
        return events

    def finish_poll(self) -> None:
        """Waits for the answer to a poll, if one is due. Answers come in the order of their calls."""
        if self._is_polled:
            self._events += self._read_result("poll_transfers")
            self._is_polled = False

    def _read_result(self, method: str) -> Any:
        answer = msgspec.msgpack.decode(self.receive(), type=_Result)
        if answer.refusal:
            message, param, status = answer.refusal
            raise RequestError(message, param=param, status=status)
        return _decoders(method).result(answer.value)


def follow(runner: Runner, link: RankLink) -> None:
    """A follower rank's loop: it makes the calls that rank 0 sends, until an empty frame comes."""
    link.send(_encode(runner.capacity))
    while frame := link.receive():
        call = msgspec.msgpack.decode(frame, type=_Call)
        value = refusal = None
        try:
            arguments = _decoders(call.method).arguments(call.arguments)
            value = getattr(runner, call.method)(*arguments)
        except RequestError as error:
            refusal = error.message, error.param, error.status
        if call.answered:
            link.send(_encode(_Result(msgspec.Raw(_encode(value)), refusal)))


def common_capacity(own: Capacity, links: list[RankLink]) -> Capacity:
    """Waits until all ranks are warm. A page has one number on all of them, so the smallest pool sets the size."""
    others = [msgspec.msgpack.decode(link.receive(), type=Capacity) for link in links]
    return functools.reduce(_least, others, own)


def _least(ours: Any, theirs: Any) -> Any:
    """Merges two capacities field by field: the smaller of two integers, and the first text that is not empty."""
    if isinstance(ours, msgspec.Struct):
        return type(ours)(*map(_least, msgspec.structs.astuple(ours), msgspec.structs.astuple(theirs)))
    if isinstance(ours, tuple):
        return tuple(map(_least, ours, theirs))
    if isinstance(ours, str):  # such as the reason why one rank has no vision tower
        return ours or theirs
    return min(ours, theirs) if type(ours) is int else ours


def _send_call(links: list[RankLink], method: str, *arguments: Any, answered: bool = False) -> None:
    if links:
        frame = _encode(_Call(method, msgspec.Raw(_encode(arguments)), answered))
        for link in links:
            link.send(frame)


class Broadcast:
    """Implements plan.Runner with all the ranks that serve one scheduler.

    `head` is the rank that samples, and `same_stage` are the other ranks of the last pipeline stage. `defers_steps` is
    for a head whose steps block the host: they wait until their results are due, so that the earlier stages get their
    next plans first.
    """

    def __init__(
        self,
        capacity: Capacity,
        head: Runner | RankLink,
        same_stage: list[RankLink],
        earlier_stages: list[RankLink],
        defers_steps: bool = False,
    ) -> None:
        self.capacity = capacity
        self._head = head
        self._same_stage = same_stage
        self._earlier_stages = earlier_stages
        self._defers_steps = defers_steps
        self._deferred: deque[tuple[str, tuple[Any, ...]]] = deque()  # the head's calls: a method and its arguments
        self._links = same_stage + earlier_stages
        if isinstance(head, RankLink):
            self._links.insert(0, head)
        self._votes = TransferVotes(ranks=1 + len(same_stage) + len(earlier_stages))

    def forward(self, plan: StepPlan) -> None:
        _send_call(self._earlier_stages + self._same_stage, "forward", plan)
        self._launch("forward", plan)

    def sample(self, masks: TokenMasks | None, processings: Sequence[Processing] = ()) -> None:
        _send_call(self._earlier_stages + self._same_stage, "sample", None, processings)
        if masks and self._defers_steps:  # the scheduler reuses their memory before a deferred step runs
            masks = replace(masks, bits=masks.bits.copy())
        self._launch("sample", masks, processings)

    def collect(self) -> StepResult:
        self._run_deferred("sample")
        if isinstance(self._head, RankLink):
            _send_call([self._head], "collect", answered=True)
            result: StepResult = self._head.receive_result("collect")
        else:
            result = self._head.collect()
        _send_call(self._earlier_stages + self._same_stage, "collect")
        return result

    def start_transfer(self, transfer: Transfer) -> None:
        _send_call(self._links, "start_transfer", transfer)
        if not isinstance(self._head, RankLink):
            self._head.start_transfer(transfer)

    def poll_transfers(self, wait: bool = False) -> list[TransferEvent]:
        """Each rank moves its own share of a page, so an event counts once all of them have reported it."""
        if wait:  # an earlier stage cannot answer until the head has received its steps
            self._run_deferred(None)
        agreed = []
        for rank in self._head, *self._same_stage, *self._earlier_stages:
            for event in rank.poll_transfers(wait):
                if self._votes.is_first_failure(event):  # the other ranks would wait for their peers in vain
                    self.start_transfer(Cancel(event.id))
                agreed += self._votes.add(event)
        return agreed

    def __getattr__(self, method: str) -> Callable[..., Any]:
        """Any other method waits for all ranks, and raises the first refusal.

        It returns the head's value. A boolean is True only if it is on every rank.
        """
        signature = inspect.signature(getattr(Runner, method))

        def call(*positional: Any, **named: Any) -> Any:
            bound = signature.bind(self, *positional, **named)
            bound.apply_defaults()
            head = self._head
            links = self._links
            arguments = bound.args[1:]
            self._run_deferred(None)
            _send_call(links, method, *arguments, answered=True)
            waits = [functools.partial(link.receive_result, method) for link in links]
            if not isinstance(head, RankLink):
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
        if isinstance(self._head, RankLink):
            _send_call([self._head], method, *arguments)
        elif self._defers_steps:
            self._deferred.append((method, arguments))
        else:
            getattr(self._head, method)(*arguments)

    def _run_deferred(self, last: str | None) -> None:
        """Makes the head's deferred calls: up to the first of the method `last`, or with None all."""
        while self._deferred:
            method, arguments = self._deferred.popleft()
            getattr(self._head, method)(*arguments)
            if method == last:
                return
