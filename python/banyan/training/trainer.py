"""The training loop, and the state that it saves and resumes from."""

import itertools
import json
import math
import operator
import random
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from safetensors.torch import save
from torch.overrides import TorchFunctionMode

from banyan.models.transformer import Transformer
from banyan.settings.config import StartupError
from banyan.training import objective
from banyan.training.batches import PaddedBatch, make_batches
from banyan.training.folder import Folder, replacing
from banyan.training.options import TrainOptions
from banyan.training.progress import Timer, say
from banyan.training.samples import Sample
from banyan.training.student import Student

WARM_UP_STEPS = 40
WARM_UP_SHARE = 0.1  # of the run, if that is sooner
DECAY_SHARE = 0.7  # the learning rate falls to zero over this last share of the run
MAX_GRADIENT_NORM = 0.5


@dataclass
class Spent:
    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0


class _Unrounded(TorchFunctionMode):
    """Keeps Muon's matmuls in float32. Its bfloat16 is far slower on a CPU that has no instructions for it."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is torch.Tensor.bfloat16 else func(*args, **kwargs or {})


class Trainer:
    def __init__(
        self, target: Transformer, training: list[Sample], held_out: list[Sample], options: TrainOptions, folder: Folder
    ) -> None:
        self._target = target
        self._options = options
        self._folder = folder
        device = target.embedding.device
        self._batches = make_batches(training, options.batch_tokens, device)
        self._held_out = make_batches(held_out, options.batch_tokens, device)
        vocabulary = _most_frequent(training, target.spec.vocab_size, options.draft_vocab_size)
        longest = max(batch.tokens.shape[1] for batch in self._batches + self._held_out)
        self.student = Student(target, vocabulary.to(device), longest)
        weights = self.student.weights.values()
        self._optimizers = [
            torch.optim.Muon([x for x in weights if x.ndim == 2], adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW([x for x in weights if x.ndim == 1], betas=(0.9, 0.95), weight_decay=0.0),
        ]
        self._spent = Spent()
        if folder.checkpoint.exists():
            self._resume()

    def run(self) -> None:
        """The host waits for the device only to report and to save."""
        spent = self._spent
        batches = self._shuffled_batches()
        losses = []
        reports = Timer()
        saves = Timer(self._options.save_seconds)
        while self._share_done < 1:
            began = time.monotonic()
            batch = next(batches)
            losses.append(self._step(batch))
            spent.steps += 1
            spent.tokens += batch.size
            spent.seconds += time.monotonic() - began
            saving = saves.is_due() or self._share_done >= 1
            if saving or spent.steps == 1 or reports.is_due():
                self._report(torch.stack(losses).mean().item())
                losses.clear()
            if saving and self._share_done < 1:
                self._save()
        self._save()

    @property
    def _share_done(self) -> float:
        return max(self._spent.seconds / self._options.train_seconds, self._spent.steps / self._options.train_steps)

    def _shuffled_batches(self) -> Iterator[PaddedBatch]:
        epochs = (random.Random(epoch).sample(self._batches, len(self._batches)) for epoch in itertools.count())
        return itertools.islice(itertools.chain.from_iterable(epochs), self._spent.steps, None)

    def _step(self, batch: PaddedBatch) -> torch.Tensor:
        warm_up = max((self._spent.steps + 1) / WARM_UP_STEPS, self._share_done / WARM_UP_SHARE)
        decay = (1 - self._share_done) / DECAY_SHARE
        rate = self._options.learning_rate * min(warm_up, 1.0, decay)
        loss = objective.loss(self.student, self._target, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.student.weights.values(), MAX_GRADIENT_NORM)
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = rate
            with _Unrounded() if loss.is_cpu else nullcontext():
                optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    def _report(self, loss: float) -> None:
        spent = self._spent
        if not math.isfinite(loss):
            raise StartupError(f"The loss is {loss} by step {spent.steps:,}. Run again with a lower --learning-rate.")
        say(
            f"Training: {min(self._share_done, 1):.0%}, {spent.seconds:.0f} s, step {spent.steps:,}, "
            f"epoch {spent.steps / len(self._batches):.1f}, loss {loss:.3f}, "
            f"{spent.tokens / spent.seconds:,.0f} tokens/s."
        )

    def _save(self) -> None:
        student = self.student
        path = self._folder.path
        with replacing(path / "model.safetensors") as fresh:
            fresh.write_bytes(save(student.published_tensors(), {"format": "pt"}))
        with replacing(path / "config.json") as fresh:
            fresh.write_text(json.dumps(student.published_config(), indent=2) + "\n")
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        with replacing(self._folder.checkpoint) as fresh, fresh.open("wb") as file:
            torch.save({"weights": student.weights, "optimizers": optimizers, "spent": asdict(self._spent)}, file)
        shares = objective.acceptance(student, self._target, self._held_out)
        say(
            f"Saved at step {self._spent.steps:,}. Held-out acceptance by depth: "
            f"{', '.join(f'{share:.3f}' for share in shares)}. "
            f"A chain of {len(shares)} would accept {1 + sum(itertools.accumulate(shares, operator.mul)):.2f} tokens."
        )

    @torch.no_grad()
    def _resume(self) -> None:
        path = self._folder.checkpoint
        try:
            saved = torch.load(path, "cpu", weights_only=True)
            for name, weight in self.student.weights.items():
                weight.copy_(saved["weights"][name])
        except Exception as error:  # a damaged pickle fails in many ways
            raise StartupError(f"{path} is damaged. Delete it to train anew on the same samples.") from error
        for optimizer, state in zip(self._optimizers, saved["optimizers"]):
            optimizer.load_state_dict(state)
        self._spent = Spent(**saved["spent"])
        say(f"Resuming at step {self._spent.steps:,}, after {self._spent.seconds:.0f} s of training.")


def _most_frequent(samples: list[Sample], vocab_size: int, count: int) -> torch.Tensor:
    """Ties go to the lower id, which in most tokenizers is the commoner token."""
    counts = np.bincount(np.concatenate([sample.answer for sample in samples]), minlength=vocab_size)
    return torch.from_numpy(np.sort(np.argsort(-counts, kind="stable")[:count]))
