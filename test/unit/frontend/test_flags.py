import subprocess
import sys

import pytest

from banyan.cli import main
from banyan.settings.command_line import Parser, config_from_settings
from banyan.settings.config import StartupError
from banyan.settings.flags import build_config, peer_flags, reference
from banyan.settings.peer_flags import PEER_FLAGS
from serving import ROOT


def parse(line):
    return build_config(Parser().read(line.split()))


def test_flags_page_matches_the_settings():
    assert (ROOT / "docs/flags.md").read_text() == reference() + "\n", (
        "run: python -m banyan.settings.flags > docs/flags.md"
    )


def test_sglang_and_vllm_spellings_give_the_same_settings():
    sglang = parse("--model-path m --context-length 64 --disable-radix-cache --mem-fraction-static .5 --page-size 4")
    vllm = parse("--model m --max-model-len 64 --no-enable-prefix-caching --gpu-memory-utilization .5 --block-size 4")
    assert sglang == vllm
    assert (vllm.model.context_length, vllm.runner.mem_fraction_static, vllm.http.port) == (64, 0.5, 30000)
    assert vllm.scheduler.disable_radix_cache


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("", "--model-path"),
        ("--model m --page-size 3", "--page-size must be a power of two"),
        ("--model m --chunked-prefill-size 0", "--chunked-prefill-size must be"),
        ("--model m --mem-fraction-static nan", "--mem-fraction-static must be"),
        ('--model m --hf-overrides {"a":"\\ud800"}', "not valid JSON"),
        pytest.param("--model m --hf-overrides" + ".a" * 3000 + " 1", "nested too deeply", id="deep"),
        ("--model m --port 70000", "--port must be"),
        ("--model m --dtype int3", "--dtype: must be one of auto, bfloat16"),
        ("--model m --port 80x", "--port: must be a whole number"),
        ("--model m --contxt-length 5", "There is no flag --contxt-length. Did you mean --context-length?"),
        ("--model m --cpu-offload-gb 8", "--cpu-offload-gb 8 is not supported. The weights must fit"),
        ("--model m --kv-cache-dtype bfloat16 --dtype half", "KV has the weights' type"),
        ("--model m --hf-overrides.a", "--hf-overrides.a needs a value"),
        ("--model m --root-path llm", "--root-path must be a path"),
        ("--model m --lora-paths a=x a=y", "--lora-paths has two adapters of one name."),
        ("--model m --scheduling-policy lottery", "It may be fcfs or priority."),
        ("--model m --speculative-config {}", "It needs `method`"),
        ("--model m --api-key first secret", "a word too many after --api-key"),
        ("--model m --api-kye=secret", "Did you mean --api-key?"),
        ("--model m --a=secret", "--a could be any of"),
        ("--model m --config absent.yaml", "Cannot read --config absent.yaml"),
        ("--model m --hf-overrides [1]", "must be a JSON object"),
    ],
)
def test_bad_setting_is_refused_before_anything_starts(line, complaint, capsys):
    with pytest.raises(SystemExit) as exit_:
        main(["serve", *line.split()])
    message = exit_.value.code + capsys.readouterr().err
    assert complaint in message and "\n" not in message and "secret" not in message


def test_vllm_launch_line_keeps_its_meaning(capsys):
    vllm = parse(
        "m -tp 1 --max_model_len=32K --max-num-seqs 2k --scheduling-policy priority --generation-config vllm "
        "--kv-cache-dtype auto --log-level INFO"
    )
    assert vllm == parse(
        "--model-path m --context-length 32768 --max-running 2000 --enable-priority-scheduling "
        "--schedule-low-priority-values-first --sampling-defaults openai --tp 1 --dp-size 1"
    )
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "line",
    [
        '--speculative-config {"method":"eagle3","model":"h","num_speculative_tokens":3}',
        "--spec-method eagle3 --spec-model h --spec-tokens 3",
    ],
)
def test_vllm_speculation_is_a_chain(line):
    assert parse(f"m {line}") == parse(
        "m --speculative-algo EAGLE3 --speculative-draft h --speculative-num-steps 3 --speculative-eagle-topk 1 "
        "--speculative-num-draft-tokens 4"
    )


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-model-len auto", ""),
        ("--max-model-len -1", ""),
        ("--kv-cache-dtype bfloat16", "--dtype bfloat16"),
        ("--tp 8 --dp 4 --enable-dp-attention", "--tp 8 --attn-dp-size 4"),
        ("-tp 2 -dp 4 -ep", "--tp 8 --attn-dp-size 4 --enable-expert-parallel"),
        ("--speculative-algorithm EAGLE", "--speculative-algorithm NEXTN"),
        (
            "--speculative_config.method qwen3_5_mtp --port 1 -sc.num_speculative_tokens=2",
            "--port 1 --spec-method mtp --spec-tokens 2",
        ),
        (
            '--hf-overrides.rope_scaling.factor 4.0 --hf-overrides {"rope_scaling":{"type":"yarn"}} --hf-o.names+ a,b',
            '--hf-overrides {"rope_scaling":{"type":"yarn","factor":4.0},"names":["a","b"]}',
        ),
        ("--hf-overrides.a 128k --hf-overrides.b 2K", '--hf-overrides {"a":128000,"b":2048}'),
        ("--hf-overrides.a+ x --hf-overrides.a+ y,z", '--hf-overrides {"a":["x","y","z"]}'),
        ('--hf-overrides.a.b 1 --hf-overrides.a {"c":2}', '--hf-overrides {"a":{"b":1,"c":2}}'),
        ('--hf-overrides {"a":1} --hf-overrides {"b":[1]} --hf-overrides.b [2]', '--hf-overrides {"b":[2]}'),
        ("--moe-backend cutlass --mm-encoder-tp-mode data --load-format mistral -O3 -cc.mode=3", ""),
    ],
)
def test_peers_current_spellings_keep_their_meaning(theirs, ours):
    assert parse(f"m {theirs}") == parse(f"m {ours}")


def test_sglangs_expert_parallelism_leaves_replicas_whole():
    sizes = parse("m --tp 2 --dp 4 --enable-ep-moe").parallel
    assert (sizes.dp_size, sizes.ranks, sizes.expert_sets) == (4, 2, 2)


def test_each_flag_without_a_meaning_gets_one_line(capsys):
    line = "--trust-remote-code --cuda-graph-bs 1 2 4 --model m --attention-backend fa3 --schedule-conservativeness .3"
    assert parse(line) == parse("m")
    warned = [line.split()[1] for line in capsys.readouterr().err.splitlines()]
    assert sorted(warned) == sorted(word for word in line.split() if word.startswith("--") and word != "--model")


def test_no_flag_of_ours_is_listed_as_a_peers():
    offered = {spelling[2:] for spellings, _ in peer_flags() for spelling in spellings}
    assert {name for flag in PEER_FLAGS for name in flag.spellings.split()} == offered, (
        "remove it from settings/peer_flags.py"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file_reads_like_flags_and_yields_to_them(tmp_path, encoding):
    text = """# staging
model: m
port: 1
max_model_len: 4k
revision: 0123456
served-model-name: 1.10
enforce-eager: yes
enable-prefix-caching: false
disable-overlap-schedule: false
tokenizer:
hf-overrides: {rope_theta: 5.0}
chunked-prefill-size: -1
"""
    (path := tmp_path / "flags.yaml").write_text(text, encoding, newline="\r\n")
    assert parse(f"--port 2 --config {path}") == parse(
        "m --port 2 --context-length 4000 --revision 0123456 --served-model-name 1.10 --disable-cuda-graph "
        '--disable-radix-cache --json-model-override-args {"rope_theta":5.0} --chunked-prefill-size -1'
    )


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"model: m\napi-key: 'secret", "not valid YAML at line 2"),
        (b"- model", "must hold lines such as"),
        (b"model: caf\xe9", "Save it as UTF-8"),
        (b"modle-path: false", "Did you mean --model-path?"),
        (b"config: other.yaml", "names another config file"),
    ],
)
def test_bad_config_file_is_explained_without_quoting_it(tmp_path, content, complaint):
    (path := tmp_path / "flags.yaml").write_bytes(content)
    with pytest.raises(StartupError, match=complaint) as error:
        parse(f"--config {path}")
    assert "secret" not in str(error.value)


def test_keyword_arguments_are_flags(tmp_path):
    settings = {"model": tmp_path, "max_model_len": 64, "enforce_eager": True, "tp_size": 1, "hf_overrides": {"a": 1}}
    assert config_from_settings(settings) == parse(f'{tmp_path} --context-length 64 --enforce-eager --hf-o {{"a":1}}')


def test_help_is_grouped_and_leaves_out_the_peers_flags(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    text = capsys.readouterr().out
    assert text.index("Batching and the prefix cache:") < text.index("--schedule-policy fair|fcfs|lpm")
    assert "--trust-remote-code" not in text


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("banyan", {"torch", "numpy", "asyncio", "msgspec"}),
        ("banyan.cli", {"torch", "transformers", "fastapi", "tokenizers", "zmq", "yaml"}),
        ("banyan.engine", {"torch", "transformers"}),
        ("banyan.api.lifecycle", {"torch", "transformers"}),
        ("banyan.workers.detokenizer", {"torch", "transformers", "fastapi"}),
    ],
)
def test_process_imports_only_what_it_needs(module, heavy):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT / "python", text=True).split()
    assert module in loaded and not heavy.intersection(loaded)


@pytest.mark.parametrize("name", ["api-key", "admin_api_key", "ssl-certfile"])
@pytest.mark.parametrize("value", ["", " #secret", " no", " Off", " ~", " null", " yes", " []", " [secret]", " {a: 1}"])
def test_config_line_that_gives_a_key_no_text_stops_the_start(tmp_path, name, value):
    (path := tmp_path / "flags.yaml").write_text(f"model: m\n{name}:{value}\n")
    with pytest.raises(StartupError, match=f"`{name}` no text") as error:
        parse(f"--config {path}")
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("api-key: secret\napi-key:", "no text"),
        ("api-key: ''", "one or more printable"),
        ("trust-remote-code:\n  api-key: secret", "Remove its indentation"),
    ],
)
def test_key_is_not_lost_in_a_config_file(tmp_path, text, complaint):
    (path := tmp_path / "flags.yaml").write_text(f"model: m\n{text}\n")
    with pytest.raises(StartupError, match=complaint):
        parse(f"--config {path}")


@pytest.mark.parametrize(("written", "key"), [("'#secret'", "#secret"), ('"no"', "no"), ("007", "007"), ("a#b", "a#b")])
def test_key_in_a_config_file_is_kept_as_written(tmp_path, written, key):
    (path := tmp_path / "flags.yaml").write_text(f"model: m\napi-key: {written}\n")
    assert parse(f"--config {path}").access.api_key == key


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--config", ""], "needs the path"),
        (["--config", "keys.yaml", "--config", "model.yaml"], "given twice"),
        (["--host", ""], "--host must be an address"),  # which sockets read as every interface
        (["--trust-remote-code", " --api-key", "secret"], "--api-key is not written as a flag"),
        (["--trust-remote-code", "\N{EM DASH}api-key", "secret"], "--api-key is not written as a flag"),
        (["--trust-remote-code", "--api-key secret"], "--api-key is not written as a flag"),
    ],
)
def test_slip_on_the_command_line_does_not_open_the_server(words, complaint):
    with pytest.raises(StartupError, match=complaint) as error:
        build_config(Parser().read(["m", *words]))
    assert "secret" not in str(error.value)
