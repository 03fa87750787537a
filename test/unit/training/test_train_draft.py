"""The command, on tiny random models."""

import contextlib
import io
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from banyan import Engine
from banyan.cli import main
from banyan.models.load import load_model
from banyan.settings.config import ModelConfig
from banyan.text.tokenizer import Tokenizer
from banyan.training import objective
from banyan.training.batches import make_batches
from banyan.training.generation import Generation
from banyan.training.samples import Sample
from banyan.training.student import Student
from checkpoints import write_checkpoint
from models.test_text_parts import TEXT_PARTS, write_text_part
from models.variants import VARIANTS
from runner.draft_layers import as_multimodal, write_model
from vision_checkpoints import write_vision_checkpoint

CPU = torch.device("cpu")
SMALL = ("--device", "cpu", "--max-total-tokens", 16384, "--batch-tokens", 512, "--draft-vocab-size", 256)


def train(model, head, *flags):
    """The exit status or the error, and the progress."""
    with contextlib.redirect_stderr(io.StringIO()) as log, pytest.raises(SystemExit) as ending:
        main(["train-draft", *map(str, (model, "-o", head, *SMALL, *flags))])
    return ending.value.code, log.getvalue()


def given(model):
    return "-i", model / "prompts.jsonl"


def held_out(log):
    return [float(share) for share in re.findall(r"by depth: (.*)\. A chain", log)[-1].split(", ")]


def samples(head):
    return [json.loads(line) for line in (head / "training/samples.jsonl").read_text().splitlines() if line]


def with_samples_of(head, folder):
    shutil.copytree(head / "training", folder / "training", ignore=shutil.ignore_patterns("checkpoint.pt"))
    return folder


def made_learnable(folder):
    """Its layers are damped and its choices sharpened, so that a head can learn it in seconds."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        tensor *= 0.012 if re.search("o_proj|out_proj|down_proj", name) else 2 if "lm_head" in name else 1
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return made_learnable(write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=7))


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    head = tmp_path_factory.mktemp("head")
    (model / "prompts.jsonl").write_text("\n".join(json.dumps({"text": f"{number}"}) for number in range(100)))
    budget = ("--generate-tokens", 1000, "--answer-tokens", 56)
    status, log = train(model, head, *given(model), *budget, "--train-steps", 80, "--learning-rate", 0.01)
    assert status == 0, log
    return head, log


def test_it_learns(model, trained, tmp_path):
    head, log = trained
    _, untrained = train(model, with_samples_of(head, tmp_path), *given(model), "--train-steps", 1)
    assert held_out(untrained)[0] < 0.05
    assert min(held_out(log)) > 0.3, log


def test_the_server_accepts_the_very_drafts_that_the_trainer_counts(model, trained):
    head, _ = trained
    prompts = [sample["prompt"] for sample in samples(head)[:16]]
    chain = {"speculative_num_steps": 3, "speculative_eagle_topk": 1, "disable_adaptive_speculation": True}
    flags = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": head, **chain}
    flags["disable_speculative_copying"] = True
    flags |= {"disable_overlap_schedule": True}  # with it, the last drafts of an answer are cut short
    with Engine(model, device="cpu", max_total_tokens=8192, disable_radix_cache=True, **flags) as engine:
        replies = engine.generate(prompts, {"temperature": 0, "max_new_tokens": 48, "ignore_eos": True})

    target, tensors = load_model(ModelConfig(str(model)), CPU), load_file(head / "model.safetensors")
    student = Student(target, tensors["t2d"].nonzero()[:, 0], 256)
    student.weights = {name: tensors[f"{name}.weight"] for name in student.weights}
    expected, served = [], []
    for prompt, reply in zip(prompts, replies):
        sample, meta = Sample(tuple(prompt), tuple(reply["output_ids"])), reply["meta_info"]
        runs = 1 + objective.hits(student, target, *make_batches([sample], 1, CPU))[:, 0].cumprod(0).sum(0)
        origin, steps = len(prompt) - 1, 0
        while origin + 2 < sample.length:
            origin, steps = origin + int(runs[origin]), steps + 1
        expected.append(steps)
        served.append(47 - round(meta["spec_verify_ct"] * (meta["spec_accept_length"] - 1)))
    assert served == expected
    assert sum(served) < 16 * 47 / 1.5


def test_an_interrupted_training_ends_as_an_unbroken_one(model, trained, tmp_path, monkeypatch):
    whole, broken = (with_samples_of(trained[0], tmp_path / name) for name in ("whole", "broken"))
    flags, loss, steps = (*given(model), "--train-steps", 8, "--train-seconds", 1e9), objective.loss, iter(range(99))

    def interrupted(*arguments):
        if next(steps) == 5:
            raise KeyboardInterrupt
        return loss(*arguments)

    assert train(model, whole, *flags)[0] == 0
    monkeypatch.setattr(objective, "loss", interrupted)
    assert train(model, broken, *flags, "--save-seconds", 1e-9)[0] == 130
    status, log = train(model, broken, *flags)
    assert status == 0 and "Resuming at step 5," in log and "Generating" not in log
    torch.testing.assert_close(*(load_file(head / "model.safetensors") for head in (whole, broken)), rtol=0, atol=0)

    checkpoint = broken / "training/checkpoint.pt"
    checkpoint.write_bytes(checkpoint.read_bytes()[:5000])
    assert "checkpoint.pt is damaged" in train(model, broken, *flags)[0]


def test_a_time_budget_ends_training_in_bfloat16(model, trained, tmp_path):
    flags = (*given(model), "--train-seconds", 0.5, "--dtype", "bfloat16")
    status, log = train(model, with_samples_of(trained[0], tmp_path), *flags)
    assert status == 0 and "Training: 100%" in log
    assert load_file(tmp_path / "model.safetensors")["fc.weight"].dtype == torch.bfloat16


def test_training_in_float32_multiplies_nothing_in_bfloat16(model, trained, tmp_path):
    """Few CPUs have instructions for that, and on the others a step would take minutes."""
    types = set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, _, args=(), kwargs=None):
            if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
                types.add(args[0].dtype)
            return func(*args, **kwargs or {})

    with Products():
        status, log = train(model, with_samples_of(trained[0], tmp_path), *given(model), "--train-steps", 1)
    assert status == 0 and types == {torch.float32}, log


def test_a_file_of_prompts_with_a_break_in_generation(model, tmp_path, monkeypatch):
    lines = [
        {"prompt": "one"},
        {"text": "two"},
        {"messages": [{"role": "user", "content": "three"}, {"role": "assistant", "content": "another model's"}]},
        {"conversations": [{"from": "human", "value": "four"}]},
        {"custom_id": "a", "body": {"messages": [{"role": "user", "content": "five"}]}},
        {"prompt": "x" * 600},
    ]
    file, head, judge, judged = tmp_path / "prompts.jsonl", tmp_path / "head", Generation._judge, iter(range(99))
    file.write_bytes("\r\n\r\n".join(map(json.dumps, lines)).encode("utf-16"))
    flags = ("-i", file, "--answer-tokens", 12, "--train-steps", 1, "--max-running-requests", 1)

    def interrupted(*arguments):
        if next(judged) == 3:
            raise KeyboardInterrupt
        judge(*arguments)

    monkeypatch.setattr(Generation, "_judge", interrupted)
    assert train(model, head, *flags)[0] == 130
    unfinished = head / "training/samples.unfinished.jsonl"
    before = unfinished.read_text()
    unfinished.write_text(before + '{"prompt":[1,')
    status, log = train(model, head, *flags)
    assert status == 0 and "too long" in log
    after = (head / "training/samples.jsonl").read_text()
    assert before and after.startswith(before)
    decode = Tokenizer.load(ModelConfig(str(model))).backend.decode
    prompts = {decode(json.loads(line)["prompt"], False) for line in after.splitlines() if line.endswith("}")}
    turns = {
        f"<|im_start|>user\n{word}<|im_end|>\n<|im_start|>assistant\n" for word in ("one", "three", "four", "five")
    }
    assert prompts == turns | {"two"}


@pytest.mark.parametrize(("family", "chat"), [("qwen3", True), pytest.param("mistral", False, marks=pytest.mark.slow)])
def test_a_shallow_model_invents_its_prompts_and_gets_a_head_that_loads(tmp_path, family, chat):
    model, head = write_checkpoint(tmp_path / "model", family), tmp_path / "head"
    if not chat:
        (model / "chat_template.jinja").unlink()
    budget = ("--generate-tokens", 24, "--answer-tokens", 8, "--max-running-requests", 4, "--train-steps", 2)
    status, log = train(model, head, *budget)
    assert status == 0, log
    decode = Tokenizer.load(ModelConfig(str(model))).backend.decode
    for prompt in (decode(sample["prompt"], False) for sample in samples(head)):
        assert prompt.startswith("<|im_start|>user\n") == prompt.endswith("<|im_end|>\n<|im_start|>assistant\n") == chat
    flags = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": head}
    with Engine(model, device="cpu", max_total_tokens=512, disable_adaptive_speculation=True, **flags) as engine:
        assert engine.generate("Hello", {"max_new_tokens": 8, "ignore_eos": True})["meta_info"]["spec_verify_ct"] > 0


def write_other_kind(folder, kind):
    if kind == "qwen3.5 with a tower":
        write_model(folder, "qwen3.5-moe")
        as_multimodal(folder)
    elif kind == "muse glimmer":  # its output norms would undo the damping, and a tight cap the sharpening
        model = write_text_part(folder, kind)
        for name, weight in model.named_parameters():
            if re.search("language_model.*post_(attention|feedforward)_layernorm", name):
                weight.data.fill_(0.012 - 1)
        model.config.text_config.update({"final_logit_softcapping": 20.0, "output_multiplier": 1.0})
        model.save_pretrained(folder)
    elif kind in TEXT_PARTS:
        write_text_part(folder, kind)
    elif kind in VARIANTS:
        write_checkpoint(folder, VARIANTS[kind][0], **VARIANTS[kind][1])
    else:
        write_vision_checkpoint(folder, kind)
    return made_learnable(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        "qwen3.5 with a tower",
        "qwen3-next, a dense layer",
        "nemotron-h, latent experts",
        "mistral 3 on mistral",
        "kimi k2.5",
        "muse glimmer",
        "qwen2.5-vl",
    ],
)
def test_head_of_a_recurrent_or_multimodal_model_drafts_and_leaves_the_answer_unchanged(tmp_path, kind):
    model, head = write_other_kind(tmp_path / "model", kind), tmp_path / "head"
    (model / "prompts.jsonl").write_text("\n".join(json.dumps({"text": f"{number}"}) for number in range(100)))
    budget = ("--generate-tokens", 800, "--answer-tokens", 40, "--max-running-requests", 16)
    status, log = train(model, head, *given(model), *budget, "--train-steps", 40, "--learning-rate", 0.01)
    assert status == 0, log

    def answer(**flags):
        with Engine(model, device="cpu", max_total_tokens=4096, disable_adaptive_speculation=True, **flags) as engine:
            return engine.generate(["101", "7 7", "x"], {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True})

    drafted = answer(speculative_algorithm="EAGLE3", speculative_draft_model_path=head)
    assert [reply["output_ids"] for reply in drafted] == [reply["output_ids"] for reply in answer()]
    assert max(reply["meta_info"]["spec_accept_length"] for reply in drafted) > 1.1


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (None, "Cannot read"),
        ("", "at least 2 prompts"),
        ('{"prompt": "a"}\n{"prompt": ', "Line 2 is not valid JSON"),
        ('{"question": "a"}', "Line 1: It needs a string in `prompt`"),
        ('{"messages": "hello"}', "Line 1: A conversation must be a list"),
        ('{"messages": [{"role": "assistant", "content": "a"}]}', "Line 1: The conversation has nothing to answer"),
        ('{"messages": [{"role": "wizard", "content": "a"}]}', "Line 1: .*role"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(model, tmp_path, content, fault):
    if content is not None:
        (tmp_path / "prompts.jsonl").write_text(content)
    assert re.search(fault, train(model, tmp_path / "head", "-i", tmp_path / "prompts.jsonl")[0])
    assert not (tmp_path / "head").exists()


@pytest.mark.parametrize("flag", ["--train-seconds=0", "--learning-rate=nan", "--batch-tokens=x", "--answer-tokens=1"])
def test_a_bad_flag_is_named(model, tmp_path, flag):
    assert train(model, tmp_path, flag)[0].startswith(f"error: {flag.partition('=')[0]}")


def test_no_other_folder_is_overwritten(model, trained, tmp_path):
    assert "holds other files" in train(model, model)[0]
    assert "Not a directory" in train(model, model / "config.json")[0]
    assert "begun with another --model-path" in train(shutil.copytree(model, tmp_path / "other"), trained[0])[0]
    assert "begun with another --input-file" in train(model, trained[0])[0]


def test_a_model_without_a_family_is_refused_before_anything_is_generated(tmp_path):
    status, _ = train(write_checkpoint(tmp_path / "model", "granite"), tmp_path / "head")
    assert "GraniteForCausalLM" in status and not (tmp_path / "head").exists()


def test_last_batch_has_no_rows_of_padding():
    samples = [Sample((1, 2), (3,) * length) for length in (70, 5, 6, 7)]
    assert [batch.tokens.shape for batch in make_batches(samples, 256, CPU)] == [(2, 128), (2, 64)]
