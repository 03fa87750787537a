"""Has this release write a data folder and a draft head, for test_stored.py to open under all later ones.

    PYTHONPATH=test/support:test/unit python test/release/write_stored.py

Run it once, for a release that changes a stored format. What an earlier release wrote is never written again.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import banyan
from checkpoints import load_reference, write_checkpoint
from serving import ENVIRONMENT, ROOT, Server, wait_until

# Whatever is stored expires, so it is written under a clock that is a century ahead.
CLOCK = "import time\nnow = time.time\ntime.time = lambda: now() + 100 * 365 * 86400\n"


def write_head(folder, scratch):
    """With its model, whose layers are damped so that a head can learn it. Returns transformers' greedy answers."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = write_checkpoint(folder / "model", dtype=torch.bfloat16, num_hidden_layers=7, **sizes)
    tensors = load_file(model / "model.safetensors")
    for name, tensor in tensors.items():
        tensor *= 0.012 if "o_proj" in name or "down_proj" in name else 2 if "lm_head" in name else 1
    save_file(tensors, model / "model.safetensors")
    (scratch / "prompts.jsonl").write_text("\n".join(json.dumps({"text": f"{number}"}) for number in range(100)))
    flags = "--device cpu --max-total-tokens 16384 --batch-tokens 512 --draft-vocab-size 256 --generate-tokens 2000"
    flags += " --answer-tokens 56 --train-steps 150 --learning-rate 0.01"
    command = "train-draft", model, "-i", scratch / "prompts.jsonl", "-o", folder / "head", *flags.split()
    subprocess.run([sys.executable, "-c", "from banyan.cli import main; main()", *command], env=ENVIRONMENT, check=True)
    shutil.rmtree(folder / "head/training")
    reference, prompts = load_reference(model), [[number, 17] for number in range(15, 23)]
    answers = reference.generate(torch.tensor(prompts), max_new_tokens=24, do_sample=False, eos_token_id=None)
    return [{"prompt": prompt, "output": answer[2:].tolist()} for prompt, answer in zip(prompts, answers)]


def start_batch(client, *lengths):
    bodies = [{"prompt": "1", "max_tokens": length, "ignore_eos": True} for length in lengths]
    lines = [json.dumps({"custom_id": f"q{i}", "url": "/v1/completions", "body": b}) for i, b in enumerate(bodies)]
    file = client.files.create(file=("requests.jsonl", "\n".join(lines).encode()), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h", metadata={"tide": "høy"}
    ).id


def write_data(folder):
    """Returns what each path answered, and the ids that a test goes on from."""
    flags = "--served-model-name", "tiny", "--device", "cpu", "--max-total-tokens", 4096
    with Server(folder / "model", *flags, "--file-storage-path", folder / "data") as server:
        client = server.openai()
        client.files.create(file=("tides ø.txt", "høyvann\r\n".encode()), purpose="user_data")
        first = client.responses.create(input="Name a tree.", max_output_tokens=16, metadata={"turn": "1"})
        second = client.responses.create(input="Another.", max_output_tokens=16, previous_response_id=first.id)
        conversation = client.conversations.create(metadata={"topic": "trær"})
        client.responses.create(input="Name a river.", max_output_tokens=16, conversation=conversation.id)
        ended = start_batch(client, 4, -1, 2)
        wait_until(lambda: client.batches.retrieve(ended).status == "completed")
        files = [f"/v1/files/{file.id}" for file in client.files.list()]
        responses = [f"/v1/responses/{response.id}" for response in (first, second)]
        conversations = [f"/v1/conversations/{conversation.id}", f"/v1/conversations/{conversation.id}/items"]
        paths = *files, f"/v1/batches/{ended}", *responses, f"{responses[1]}/input_items", *conversations
        replies = {path: server.request(path)[1] for path in paths}
        contents = {f"{path}/content": server.open(f"{path}/content").read().decode() for path in files}
        third = client.responses.create(input="More.", max_output_tokens=1, previous_response_id=second.id, store=False)
        unfinished = start_batch(client, 1, 300)
        wait_until(lambda: client.batches.retrieve(unfinished).request_counts.completed == 1)
    with closing(sqlite3.connect(folder / "data/banyan.db")) as database:  # folds the log in, which is far larger
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    (folder / "data/banyan.reserve").unlink()  # filler, which a server makes again
    follows = {"previous_response_id": second.id, "input_tokens": third.usage.input_tokens}
    return {"replies": replies, "contents": contents, "follows": follows, "unfinished": unfinished}


if __name__ == "__main__":
    folder = ROOT / "test/data/releases" / banyan.__version__
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        answers = write_head(folder, Path(scratch))
        Path(scratch, "sitecustomize.py").write_text(CLOCK)
        ENVIRONMENT["PYTHONPATH"] += os.pathsep + scratch
        record = write_data(folder) | {"answers": answers}
    (folder / "record.json").write_text(json.dumps(record) + "\n")
