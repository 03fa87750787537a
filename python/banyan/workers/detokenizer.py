"""The detokenizer process: token ids in, text out. It owns stop strings, and so each request's final count."""

from banyan.process.launch import Child
from banyan.protocol.messages import Load, Output, OutputBatch, Stop, TokenBatch
from banyan.text.stream import TextStream
from banyan.text.tokenizer import Tokenizer
from banyan.text.vocabulary import Vocabulary


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._streams: dict[int, TextStream] = {}

    def process(self, batches: list[TokenBatch]) -> tuple[list[Output], list[int]]:
        """At most one Output for each request however many steps have piled up, and the ids that met a stop string."""
        due: dict[int, TextStream] = {}
        stopped = []
        for batch in batches:
            for row in batch.rows:
                if row.opening is not None:
                    self._streams[row.id] = TextStream(row.id, row.opening, self._vocabulary)
                stream = self._streams.get(row.id)
                if stream is None or not stream.push(row):  # the scheduler runs on until it hears of a stop
                    continue
                due[row.id] = stream
                if stream.finish is not None:
                    del self._streams[row.id]
                    if row.finish is None:
                        stopped.append(row.id)
        return [stream.take() for stream in due.values()], stopped


def main(child: Child) -> None:
    detokenizer = Detokenizer(Vocabulary(Tokenizer.load(child.config.model).backend))
    front, scheduler = child.outbox("front"), child.outbox("scheduler")
    load = Load()
    child.ready()
    while True:
        if not (batches := child.receive(None)):
            continue
        outputs, stopped = detokenizer.process(batches)
        if stopped:
            scheduler.send(Stop(stopped))
        if outputs or batches[-1].load != load:
            load = batches[-1].load
            front.send(OutputBatch(outputs, load))
