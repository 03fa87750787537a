"""The detokenizer process: token ids in, text out. It owns stop strings, and so each request's final count."""

import time

from banyan.process.launch import Child
from banyan.protocol.messages import Load, Output, OutputBatch, Stop, TokenBatch
from banyan.text.stream import TextStream, open_stream
from banyan.text.tokenizer import Tokenizer
from banyan.text.vocabulary import Vocabulary

FLUSH_SECONDS = 0.25  # the most by which the metrics trail a request that is not streamed


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, weight_version: str = "default") -> None:
        self._vocabulary = vocabulary
        self._weight_version = weight_version
        self._streams: dict[int, TextStream] = {}
        self._unstreamed: dict[int, TextStream] = {}

    def process(self, batches: list[TokenBatch]) -> tuple[list[Output], list[int]]:
        """At most one Output for each request however many steps have piled up, and the ids that met a stop string."""
        due: dict[int, TextStream] = {}
        stopped = []
        for batch in batches:
            for row in batch.rows:
                if row.opening is not None:
                    self._streams[row.id] = open_stream(row.id, row.opening, self._vocabulary, self._weight_version)
                    if not row.opening.decoding.streamed:
                        self._unstreamed[row.id] = self._streams[row.id]
                stream = self._streams.get(row.id)
                if stream is None:  # it met a stop string, and the scheduler ran on until it heard of that
                    continue
                if not stream.push(row):  # no output is due yet
                    continue
                due[row.id] = stream
                if stream.finish is not None:
                    del self._streams[row.id]
                    self._unstreamed.pop(row.id, None)
                    if row.finish is None:
                        stopped.append(row.id)
            if batch.next_version is not None:
                self._weight_version = batch.next_version
                for stream in self._streams.values():
                    stream.change_weights(batch.next_version)
        return [stream.take() for stream in due.values()], stopped

    @property
    def has_unstreamed(self) -> bool:
        return bool(self._unstreamed)

    def flush(self) -> list[Output]:
        """What the requests that are not streamed have gathered since their last Outputs."""
        return [stream.take() for stream in self._unstreamed.values() if stream.holds_tokens]


def main(child: Child) -> None:
    vocabulary = Vocabulary(Tokenizer.load(child.config.model).backend)
    detokenizer = Detokenizer(vocabulary, child.config.http.weight_version)
    front = child.outbox("front")
    scheduler = child.outbox("scheduler")
    load = Load()
    next_flush = 0.0
    child.ready()
    while True:
        batches = child.receive(FLUSH_SECONDS if detokenizer.has_unstreamed else None)
        outputs, stopped = detokenizer.process(batches)
        if stopped:
            scheduler.send(Stop(stopped))
        now = time.monotonic()
        if now >= next_flush:
            outputs += detokenizer.flush()
            next_flush = now + FLUSH_SECONDS
        new_load = batches[-1].load if batches else load
        if outputs or new_load != load:
            load = new_load
            front.send(OutputBatch(outputs, load))
