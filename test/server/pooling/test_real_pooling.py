"""Published checkpoints, loaded from the hub by name, against transformers."""

import pytest
import torch
import transformers

from pooled_checkpoints import assert_near, unit
from serving import SMOL, Server

pytestmark = pytest.mark.slow

TEXTS = ["Berlin has 3.5 million inhabitants.", "Crème brûlée, 東京 🙂", "The tide comes in and goes out. " * 80]
FLAGS = ("--dtype", "float32", "--max-total-tokens", 4096)


def load(name, kind):
    return transformers.AutoTokenizer.from_pretrained(name), kind.from_pretrained(name, dtype=torch.float32)


@pytest.mark.parametrize(
    ("name", "flags", "longest", "pool"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", (), 256, lambda states: states.mean(0)),
        (SMOL, ("--is-embedding",), 4096, lambda states: states[-1]),
    ],
)
@torch.no_grad()
def test_embedder(name, flags, longest, pool):
    with Server(name, *FLAGS, *flags) as server:
        found = [entry.embedding for entry in server.openai().embeddings.create(model=name, input=TEXTS).data]
    tokenizer, model = load(name, transformers.AutoModel)
    inputs = (tokenizer(text, truncation=True, max_length=longest, return_tensors="pt") for text in TEXTS)
    assert_near(found, torch.stack([unit(pool(model(**each).last_hidden_state[0])) for each in inputs]))


@torch.no_grad()
def test_cross_encoder():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    with Server(name, *FLAGS, "--allow-auto-truncate") as server:
        ranked = server.post("/v1/rerank", query=query, documents=TEXTS)
    tokenizer, model = load(name, transformers.AutoModelForSequenceClassification)
    logits = model(**tokenizer([query] * 3, TEXTS, padding=True, truncation=True, return_tensors="pt")).logits[:, 0]
    assert ranked[0]["document"] == TEXTS[0]
    assert_near([entry["score"] for entry in ranked], logits[[entry["index"] for entry in ranked]])
