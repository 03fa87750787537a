"""lm-eval and guidellm, unmodified, against the real server and on local data."""

import json
import os
import subprocess

import pytest
from huggingface_hub import snapshot_download

from other_packages import environment_with
from serving import SMOL, Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

TOOLS = ["lm-eval[api]==0.4.13", "guidellm==0.8.1"]
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a small town by the sea"]),
    ("Water boils at one hundred degrees", ["Celsius", "of separation", "north"]),
    ("Two plus two equals", ["four", "five", "twenty-two"]),
    ("The tide rises because of the pull of the", ["moon", "harbour master", "café"]),
    ("In Japanese, snow is written", ["雪", "with a brush", "🧭"]),
    ("def add(a, b):\n    return", ["a + b", "None", "a - b"]),
]
TASKS = {
    "choices": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "passage"},
    "writing": {"output_type": "generate_until", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 12}},
}
METRICS = {"choices": "acc", "rolling": "word_perplexity", "writing": "exact_match"}


@pytest.fixture(scope="module")
def run(pytestconfig, tmp_path_factory):
    """Runs a tool. They have an environment of their own, which is kept."""
    programs = environment_with(TOOLS, pytestconfig.cache.mkdir("harnesses"))
    scratch = tmp_path_factory.mktemp("tools")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(scratch), "no_proxy": "127.0.0.1"}

    def run(tool, *words):
        subprocess.run([programs / tool, *map(str, words)], check=True, env=environment, cwd=scratch)

    return run


@pytest.fixture(scope="module")
def server():
    model = snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*")
    with Server(model, "--dtype", "float32", "--context-length", 1024, "--max-total-tokens", 8192) as server:
        yield server


@pytest.fixture(scope="module")
def evaluate(run, tmp_path_factory):
    """Each task's responses, in the order of its documents."""
    tasks = tmp_path_factory.mktemp("tasks")
    with (tasks / "data.jsonl").open("w") as data:
        for text, choices in QUESTIONS:
            passage = " ".join(f"{text} {choice}." for choice in choices * 3)
            print(json.dumps({"text": text, "choices": choices, "passage": passage}), file=data)
    for name, settings in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": data.name}}, "test_split": "test"}
        task = {"task": name, "doc_to_text": "text", "doc_to_target": "{{choices[0]}}", **source, **settings}
        (tasks / f"{name}.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": METRICS[name]}]}))

    def evaluate(backend, arguments):
        output = tmp_path_factory.mktemp(backend)
        where = ("--include_path", tasks, "--tasks", ",".join(TASKS), "--output_path", output, "--log_samples")
        run("lm_eval", "--model", backend, "--model_args", arguments, "--device", "cpu", "--batch_size", 4, *where)
        samples = {name: next(output.rglob(f"samples_{name}_*")).read_text().split("\n")[:-1] for name in TASKS}
        return {name: [json.loads(line)["filtered_resps"] for line in lines] for name, lines in samples.items()}

    return evaluate


@pytest.fixture(scope="module")
def expected(server, evaluate):
    return evaluate("hf", f"pretrained={server.model},dtype=float32,max_length=1024")


@pytest.mark.parametrize(
    ("backend", "path"), [("local-completions", "/v1/completions"), ("sglang-generate", "/generate")]
)
def test_lm_eval_gets_the_answers_of_its_transformers_backend(server, evaluate, expected, backend, path):
    found = evaluate(backend, f"model={server.model},base_url={server.url}{path},max_length=1024,num_concurrent=2")
    ours, theirs = (
        [float(score) for choices in each["choices"] for score, _ in choices] + [float(s) for [s] in each["rolling"]]
        for each in (found, expected)
    )
    print(f"{backend}: the largest difference in {len(ours)} is {max(abs(a - b) for a, b in zip(ours, theirs)):.1e}")
    assert len(ours) == 24 and ours == pytest.approx(theirs, abs=1e-3)
    assert found["writing"] == expected["writing"] and all(text for [text] in found["writing"][:3])
    if backend == "local-completions":  # the other client works out "is greedy" with its comparison reversed
        greedy = [[flag for choices in each["choices"] for _, flag in choices] for each in (found, expected)]
        assert greedy[0] == greedy[1] and len(set(greedy[0])) == 2


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_guidellm_completes_every_request_at_the_length_it_asks_for(run, server, tmp_path, path):
    run(
        "guidellm",
        "run",
        f"--backend=kind=openai_http,target={server.url},request_format={path}",
        "--data=kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        "--profile=kind=concurrent,streams=4",
        "--constraint=kind=max_requests,count=12",
        f"--output=kind=json,path={tmp_path}/report.json",
        "--disable-progress",
    )
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (len(requests["successful"]), requests["errored"], requests["incomplete"]) == (12, [], [])
    assert all(
        request["output_tokens"] == 8 and request["time_to_first_token_ms"] > 0 for request in requests["successful"]
    )
