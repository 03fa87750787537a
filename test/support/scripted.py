"""The server with a scheduler process that needs no model, for outputs that no small model can be made to give.

It answers with the text between the prompt's last « and », then EOS. The request's priority is the number of tokens
in a step. A script that ends in FAIL ends in an error instead, and one that ends in WAIT runs until it is aborted.
"""

import logging
import sys
import time
from collections import deque

from banyan import cli
from banyan.process import launch
from banyan.protocol.capacity import Capacity
from banyan.protocol.messages import PAIR, Abort, Finish, Load, Opening, Submit, TokenBatch, TokenLogprob, Tokens
from banyan.text.tokenizer import Tokenizer

FAIL, WAIT = "⚡", "⌛"
logger = logging.getLogger("banyan.scripted")


def steps(request, tokenizer):
    script = tokenizer.backend.decode(request.token_ids, skip_special_tokens=False).rpartition("«")[2].partition("»")[0]
    ids, eos = tokenizer.encode(script.rstrip(FAIL + WAIT), False), tokenizer.eos_token_ids[-1]
    finish = {FAIL: Finish("error", message="The script failed."), WAIT: None}.get(script[-1:], Finish("stop", eos))
    ids += [eos] if finish and finish.matched else []
    if len(ids) > request.sampling.max_tokens:
        ids, finish = ids[: request.sampling.max_tokens], Finish("length")
    width = request.priority or 1
    rows = [Tokens(request.id, ids[start : start + width]) for start in range(0, max(1, len(ids)), width)]
    for row in rows if request.logprobs else ():
        row.logprobs = [TokenLogprob(i, -1.0, PAIR.pack(i, -1.0) * min(1, request.logprobs.top)) for i in row.token_ids]
    rows[0].opening = Opening(request.decoding, request.token_ids[-8:], 0, None, time.monotonic())
    rows[-1].finish = finish
    return deque(rows)


def main(child):
    tokenizer, detokenizer, running = Tokenizer.load(child.config.model), child.outbox("detokenizer"), {}
    context_length = child.config.model.context_length or 1 << 20
    child.ready(Capacity("none", tokenizer.backend.get_vocab_size(), context_length, 16, 1 << 16, 64))
    while True:
        rows = []
        for message in child.receive(0.001 if any(running.values()) else None):
            if isinstance(message, Submit):
                running |= {request.id: steps(request, tokenizer) for request in message.unpack()}
                logger.info("Took %s", ["background" if r.background else "live" for r in message.unpack()])
                continue
            for request_id in message.ids:
                if running.pop(request_id, None) is not None and isinstance(message, Abort):
                    logger.info("Aborted request %d", request_id)
                    rows.append(Tokens(request_id, [], finish=Finish("abort")))
        rows += [left.popleft() for left in running.values() if left]
        for row in rows:
            if row.finish:
                running.pop(row.id, None)
        detokenizer.send(TokenBatch(rows, Load(len(running))))


if __name__ == "__main__":
    launch.CHILDREN["scheduler"] = "scripted"
    cli.main(["serve", *sys.argv[1:]])
