"""The one loop: it applies messages, launches a step, and commits the one before."""

from collections.abc import Callable

from banyan.protocol.control import (
    AsyncControlRequest,
    ControlMessage,
    ControlReply,
    ControlRequest,
    Flush,
    NameWeights,
    Pause,
    Resume,
    StartProfile,
    StopProfile,
    Tune,
)
from banyan.protocol.messages import Abort, Load, RequestError, Stop, Submit, TokenBatch
from banyan.protocol.plan import Runner, StepPlan
from banyan.scheduler.scheduler import Scheduler
from banyan.workers.control import AsyncControl

Message = Submit | Abort | Stop | ControlMessage


class Loop:
    """`depth` is how many steps stay in flight between turns: 1 overlaps the host with the device, and 0 does not."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        depth: int,
        send: Callable[[TokenBatch], None],
        reply: Callable[[ControlReply], None] = lambda _: None,
    ) -> None:
        self.load = Load()  # as last sent
        self._scheduler = scheduler
        self._runner = runner
        self._depth = depth
        self._send = send
        self._reply = reply
        self._paused = False
        self._control = AsyncControl(scheduler, runner, reply, self._name_weights)

    @property
    def awaits_transfers(self) -> bool:
        return self._scheduler.admissions.transfers.in_progress

    def turn(self, messages: list[Message]) -> bool:
        """Launches one step and commits one. Returns False once nothing can happen until a message or a transfer."""
        for message in messages:
            self.apply(message)
        plan = self.plan()
        if plan:
            self._runner.forward(plan)
        return self.finish(plan)

    def plan(self) -> StepPlan | None:
        self._scheduler.poll_transfers()
        if self._halted:
            return None
        self._scheduler.images.advance(self._runner)
        return self._scheduler.plan()

    @property
    def _halted(self) -> bool:
        return self._paused or bool(self._control.released)

    def finish(self, launched: StepPlan | None) -> bool:
        """The rest of a turn, once the forward pass of `launched` has begun. Returns what `turn` does."""
        scheduler = self._scheduler
        if launched is None:
            if self._commit(keep=0):
                return True
            if scheduler.images.in_progress and not self._halted:
                self._control.advance(idle=False)
                return True
            stalled = self._halted or not scheduler.midway
            return self._control.advance(idle=stalled and not scheduler.admissions.transfers.allocations)
        # Grammar masks depend on the last step's tokens, so that step commits first. The device runs this step's
        # forward pass meanwhile.
        self._commit(keep=self._depth or 1)
        self._runner.sample(scheduler.masks(), scheduler.processings())
        scheduler.emit_dictated()
        if self._depth == 0:
            self._commit(keep=0)
        self._control.advance(idle=False)
        return True

    def apply(self, message: Message) -> None:
        if isinstance(message, Submit):
            self._scheduler.add(message.unpack(), message.continues)
        elif isinstance(message, ControlMessage) and isinstance(message.request, AsyncControlRequest):
            self._control.add(message.id, message.request)
        elif isinstance(message, ControlMessage):
            while self._commit(keep=0):
                pass
            try:
                self._reply(ControlReply(message.id, self._run_control(message.request)))
            except RequestError as refusal:
                self._reply(ControlReply(message.id, refusal.message, refused=True, param=refusal.param))
        else:
            end = self._scheduler.abort if isinstance(message, Abort) else self._scheduler.stop
            for request_id in message.ids:
                end(request_id)

    def _run_control(self, request: ControlRequest) -> str:
        match request:
            case Flush():
                self._scheduler.flush()
            case Pause(retract):
                self._paused = True
                if retract:
                    self._scheduler.retract_all()
            case Resume():
                self._paused = False
            case Tune():
                self._scheduler.tune(request)
            case NameWeights(version):
                self._name_weights(version)
            case StartProfile():
                self._runner.start_profile(request)
            case StopProfile():
                return self._runner.stop_profile()
        return ""

    def _name_weights(self, version: str) -> None:
        """No step is in flight. The version follows the tokens to the detokenizer, so each token gets its own."""
        self._send(TokenBatch([], self.load, version))

    def _commit(self, keep: int) -> bool:
        """Commits a step if more than `keep` are in flight, and sends whatever is new."""
        due = self._scheduler.steps_in_flight > keep
        if due:
            self._scheduler.commit(self._runner.collect())
        batch = self._scheduler.take_output()
        if batch.rows or batch.load != self.load:
            self.load = batch.load
            self._send(batch)
        return due
