"""The real scheduler process on the fake device, which fails or hangs for a prompt that tells it to."""

import time

from banyan.protocol.capacity import Capacity
from banyan.workers.scheduler_process import serve
from scheduler.fake_model import VOCAB_SIZE, FakeRunner

FAIL, HANG = [257], [258]


class ScriptedRunner(FakeRunner):
    def forward(self, plan):
        prompts = [admission.token_ids for admission in plan.admitted]
        if FAIL in prompts:
            raise RuntimeError("the device fell off the bus")
        if HANG in prompts:
            time.sleep(600)
        super().forward(plan)


def main(child):
    serve(child, ScriptedRunner(Capacity("fake", VOCAB_SIZE, 1024, 16, 16, 8), 0, set))
