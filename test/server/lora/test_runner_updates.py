"""Updates and the release of memory in this process: on a GPU, these replay graphs afterwards."""

from dataclasses import replace

import pytest
import torch

from banyan.grammar.masks import Grammars
from banyan.protocol.control import ControlMessage, FromDisk, Pause, ReleaseMemory, Resume, ResumeMemory
from banyan.protocol.messages import GenerateRequest, Sampling, Submit
from banyan.runner.model_runner import ModelRunner
from banyan.scheduler.scheduler import Scheduler
from banyan.settings.config import LoraConfig, SpeculationConfig
from banyan.workers.loop import Loop
from checkpoints import load_reference
from native_support import continuation
from runner.driving import ON_GPU, configure

PROMPT, BOTH = list(range(100, 170)), ("weights", "kv_cache")


class Driver:
    def __init__(self, config, runner=None):
        self.runner, self.tokens, self.receipts = runner or ModelRunner(config), [], []
        scheduler = Scheduler(config.scheduler, self.runner.capacity, Grammars(None, 0, None), connector=self.runner)
        self.loop = Loop(scheduler, self.runner, 1, self._receive, self.receipts.append)

    def _receive(self, batch):
        self.tokens += [token for row in batch.rows for token in row.token_ids]

    def submit(self, count=6, adapter=""):
        self.tokens = []
        self.loop.turn([Submit([GenerateRequest(0, PROMPT, Sampling(count, temperature=0), adapter=adapter)])])
        return self

    def run(self, *orders):
        messages = [ControlMessage(0, order) for order in orders]
        while self.loop.turn(messages):
            messages = []
        assert not any(receipt.refused for receipt in self.receipts), self.receipts
        return self.tokens


@pytest.mark.parametrize("drafts", [None, "NGRAM"])
def test_released_memory_is_freed_and_everything_runs_again(model, retrained, oracles, drafts):
    config = configure(model, max_total_tokens=1 << 17, cuda_graph_max_bs=8)
    lora = LoraConfig(lora_paths=[f"a={model}/small"], max_device_loras=1)
    driver = Driver(replace(config, lora=lora, speculation=SpeculationConfig(drafts)))
    expected = continuation(oracles["small"], PROMPT)
    assert driver.submit(adapter="a").run() == expected
    held = [driver.runner.pool.banks[0], *driver.runner.loaded.model.weights]
    reserved = torch.cuda.memory_reserved()
    driver.run(ReleaseMemory(BOTH))
    assert not any(tensor.untyped_storage().nbytes() for tensor in held)
    assert not ON_GPU or reserved - torch.cuda.memory_reserved() >= held[0].nbytes
    litter = torch.full_like(held[0], 0xFF)  # takes the old addresses, and reads as NaN
    assert driver.submit(adapter="a").run() == []
    assert driver.run(ResumeMemory(BOTH)) == expected and litter.eq(0xFF).all()
    assert bool(driver.runner.forward_pass.graphs._graphs) == ON_GPU
    driver.run(FromDisk(str(retrained)))
    assert driver.submit().run() == continuation(load_reference(retrained), PROMPT)


def test_paused_request_goes_on_with_new_weights_and_new_kv(model, retrained, oracles):
    driver = Driver(configure(model, cuda_graph_max_bs=8)).submit(12)
    driver.loop.turn([])
    before = driver.run(Pause(retract=False), FromDisk(str(retrained))).copy()
    assert before == continuation(oracles[""], PROMPT, 2)
    assert driver.run(Resume())[2:] == continuation(load_reference(retrained), PROMPT + before, 10)
