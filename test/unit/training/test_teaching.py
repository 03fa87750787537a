"""The samples, the teacher and the student."""

import pytest
import torch

from banyan.models.load import load_model
from banyan.settings.config import ModelConfig
from banyan.training.samples import Sample, loops, split
from banyan.training.student import Student
from banyan.training.teacher import teach
from checkpoints import VOCAB_SIZE, load_reference, write_checkpoint
from models.variants import VARIANTS
from runner import heads


@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("qwen2", {}), ("qwen3", {}), ("mistral", {"sliding_window": 9})]
)
def test_the_teacher_has_the_states_of_transformers(tmp_path, family, settings):
    folder = write_checkpoint(tmp_path, family, num_hidden_layers=3, **settings)
    tokens = torch.randint(VOCAB_SIZE, (3, 64), generator=torch.Generator().manual_seed(0))
    lesson = teach(load_model(ModelConfig(str(folder)), torch.device("cpu")), tokens.int(), (1, 2))
    expected = load_reference(folder)(tokens, output_hidden_states=True).hidden_states[1:]
    torch.testing.assert_close([*lesson.tapped, lesson.final], list(expected), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("variant", ["qwen3.5-moe", "qwen3-next, a dense layer", "nemotron-h"])
def test_the_teacher_starts_each_row_of_a_recurrent_model_afresh(tmp_path, variant):
    family, settings = VARIANTS[variant]
    folder = write_checkpoint(tmp_path, family, **settings)
    tokens = torch.randint(VOCAB_SIZE, (2, 64), generator=torch.Generator().manual_seed(0))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    target = load_model(ModelConfig(str(folder), dtype="float32"), torch.device(device))
    lesson = teach(target, tokens.to(device, torch.int32), (1, 2))
    expected = load_reference(folder).model(tokens, output_hidden_states=True, use_cache=False)
    wanted = [*expected.hidden_states[1:3], expected.last_hidden_state]
    torch.testing.assert_close([*lesson.tapped, lesson.final], wanted, rtol=1e-3, atol=1e-3, check_device=False)


def test_the_student_drafts_as_the_published_layout_says_at_every_depth(tmp_path):
    shape = {"num_key_value_heads": heads.KV_HEADS, "head_dim": heads.HEAD_DIM, "rms_norm_eps": heads.EPS}
    folder = write_checkpoint(tmp_path, num_hidden_layers=7, rope_theta=heads.THETA, **shape)
    target, generator = load_model(ModelConfig(str(folder)), torch.device("cpu")), torch.Generator().manual_seed(0)
    student = Student(target, torch.arange(0, VOCAB_SIZE, 2), 64)
    for weight in student.weights.values():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    tokens = torch.randint(VOCAB_SIZE, (2, 64), generator=generator).int()
    layout, tensors, reference = heads.LAYOUTS["eagle3.1"], student.published_tensors(), load_reference(folder)
    for depth, logits in enumerate(student.unroll(tokens, teach(target, tokens, student.taps).tapped)):
        text, drafts = tokens[1, :22].tolist(), tokens[1, 22 : 22 + depth].tolist()
        expected = heads.draft_logits(layout, tensors, reference, text, drafts)
        torch.testing.assert_close(logits[1, 20], expected, rtol=1e-3, atol=1e-3)


def test_head_in_nvfp4_teaches_as_its_expanded_weights_do(tmp_path):
    settings = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    config = ModelConfig(str(write_checkpoint(tmp_path)), load_format="dummy", json_model_override_args=settings)
    target = load_model(config, torch.device("cpu"))
    assert not isinstance(target.head.weight, torch.Tensor)
    student = Student(target, torch.arange(0, VOCAB_SIZE, 2), 64)
    assert torch.equal(student.output, target.parameters.read("lm_head.weight")[::2])


def test_a_loop_is_told_from_a_refrain():
    assert loops([*range(100, 140), *[*range(20)] * 4])
    assert not loops([*range(20), *range(100, 180), *range(20)])
    assert not loops([7] * 5)


def test_no_prompt_is_both_trained_on_and_held_out():
    samples = [Sample((prompt,), (answer,)) for prompt in range(100) for answer in range(3)]
    training, held_out = split(samples)
    assert len(training) + len(held_out) == 300 and held_out
    assert not {sample.prompt for sample in training} & {sample.prompt for sample in held_out}
