"""The routes that pool, on real servers and the Engine, against transformers."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers

import banyan
from checkpoints import EOS_ID
from pooled_checkpoints import assert_near, states_of, unit, write_model, write_modules
from serving import Server, wait_until

TEXTS = ["The Tide comes in.", "", "Salt, é and 海", "a long wave " * 20]
SMALL = ("--max-total-tokens", 4096)


def described(folder, model, server):
    return SimpleNamespace(model=model, tokenizer=transformers.AutoTokenizer.from_pretrained(folder), server=server)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """An embedder, and a cross-encoder. They start together."""
    first, second = tmp_path_factory.mktemp("embedder"), tmp_path_factory.mktemp("ranker")
    embedder, ranker = write_model(first, "bert", "bare"), write_model(second, "bert", "classifier", num_labels=1)
    pooling = ("Pooling", {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True})
    write_modules(first, pooling, ("Normalize", None), max_seq_length=48, do_lower_case=True)
    library = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}
    (first / "config_sentence_transformers.json").write_text(json.dumps(library), encoding="utf-8-sig")
    with Server(first, *SMALL, "--admin-api-key", "admin", wait=False) as one, Server(second, *SMALL) as other:
        one.wait_ready()
        yield {"embedder": described(first, embedder, one), "ranker": described(second, ranker, other)}


@pytest.fixture(scope="module")
def reward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward")
    model = write_model(folder, "llama", "classifier", num_labels=2, pad_token_id=EOS_ID)
    with banyan.Engine(str(folder), max_total_tokens=4096, allow_auto_truncate=True) as engine:
        yield described(folder, model, engine)


def token_ids(embedder):
    return embedder.tokenizer([f"q: {text.lower()}" for text in TEXTS], truncation=True, max_length=48).input_ids


def embeddings(embedder):
    return torch.stack([unit(states_of(embedder.model, ids).mean(0)) for ids in token_ids(embedder)])


def test_sdk_gets_the_embeddings_in_every_form(served):
    embedder = served["embedder"]
    create, expected, ids = embedder.server.openai().embeddings.create, embeddings(embedder), token_ids(embedder)
    for fields in {"input": TEXTS}, {"input": TEXTS, "encoding_format": "float"}, {"input": ids}:  # base64 by default
        reply = create(model="any", **fields)
        assert [entry.index for entry in reply.data] == [0, 1, 2, 3]
        assert_near([entry.embedding for entry in reply.data], expected)
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    [short] = create(model="any", input=TEXTS[0], dimensions=10).data
    assert_near(short.embedding, unit(expected[0, :10]))


def test_encode_answers_in_the_shape_of_its_prompt(served):
    embedder = served["embedder"]
    one, [listed] = embedder.server.post("/encode", text="", rid="r"), embedder.server.post("/encode", text=TEXTS[3:])
    assert_near([one["embedding"], listed["embedding"]], embeddings(embedder)[1::2])
    assert (one["meta_info"]["id"], listed["meta_info"]["prompt_tokens"]) == ("r", 48)


def test_batch_of_embeddings(served):
    client = served["embedder"].server.openai()
    line = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": TEXTS}}
    file = client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h")
    output = wait_until(lambda: client.batches.retrieve(batch.id).output_file_id)
    data = json.loads(client.files.content(output).text)["response"]["body"]["data"]
    assert_near([entry["embedding"] for entry in data], embeddings(served["embedder"]))


@pytest.mark.parametrize("path", ["/rerank", "/v2/rerank"])
def test_rerank_answers_as_cohere_and_jina_do(served, path):
    ranker, query = served["ranker"], "when is the tide?"
    pairs = ranker.tokenizer([query] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")
    scores, order = ranker.model(**pairs).logits[:, 0].sigmoid().topk(2)
    reply = ranker.server.post(path, model="any", query=query, documents=[{"text": TEXTS[0]}, *TEXTS[1:]], top_n=2)
    assert [(row["index"], row["document"]) for row in reply["results"]] == [
        (i, {"text": TEXTS[i]}) for i in order.tolist()
    ]
    assert_near([row["relevance_score"] for row in reply["results"]], scores)
    assert reply["usage"]["total_tokens"] == pairs["attention_mask"].sum()


def test_rerank_orders_documents_by_the_score_of_their_pair(served):
    ranker, query = served["ranker"], "when [SEP] is the tide?"
    pairs = ranker.tokenizer([query] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")
    scores, order = ranker.model(**pairs).logits[:, 0].sigmoid().sort(descending=True)
    ranked = ranker.server.post("/v1/rerank", query=query, documents=TEXTS)
    assert [(entry["index"], entry["document"]) for entry in ranked] == [(i, TEXTS[i]) for i in order.tolist()]
    assert_near([entry["score"] for entry in ranked], scores)
    [best] = ranker.server.post("/v1/rerank", query=query, documents=TEXTS, top_n=1, return_documents=False)
    assert best["index"] == order[0] and "document" not in best
    alone = ranker.server.post("/classify", text=TEXTS[0])["embedding"]
    assert_near(alone, ranker.model(**ranker.tokenizer(TEXTS[0], return_tensors="pt")).logits[0])


USER = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("name", "path", "body", "cause"),
    [
        ("embedder", "/v1/chat/completions", {"messages": USER}, "only gives embeddings"),
        ("embedder", "/v1/completions", {"prompt": "a", "max_tokens": 0}, "only gives embeddings"),
        ("embedder", "/v1/responses", {"input": "a"}, "only gives embeddings"),
        ("embedder", "/v1/messages", {"model": "m", "messages": USER, "max_tokens": 1}, "only gives embeddings"),
        ("embedder", "/generate", {"text": "a", "sampling_params": {"regex": "a"}}, "only gives embeddings"),
        ("embedder", "/classify", {"text": "a"}, "only gives embeddings"),
        ("embedder", "/v1/rerank", {"query": "a", "documents": ["b"]}, "only gives embeddings"),
        ("ranker", "/v1/embeddings", {"input": "a"}, "only gives class scores"),
        ("embedder", "/v1/embeddings", {"input": []}, "`input` is empty"),
        ("embedder", "/v1/embeddings", {"input": [[5], []]}, "Item 1 of `input` is empty"),
        ("embedder", "/v1/embeddings", {"input": [320]}, "token id 320"),
        ("embedder", "/v1/embeddings", {"input": [5] * 641}, "has 641 tokens"),
        ("embedder", "/v1/embeddings", {"input": "a" * (2**21 + 1)}, "2,097,152 characters"),
        ("embedder", "/v1/embeddings", {"input": "a", "dimensions": 65}, "from 1 to 64"),
        ("embedder", "/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "`encoding_format`"),
        ("embedder", "/encode", {"text": "a", "input_ids": [5]}, "exactly one of"),
        ("ranker", "/classify", {"text": "a", "dimensions": 1}, "is for embeddings"),
        ("ranker", "/classify", {"messages": USER}, "no chat template"),
        ("ranker", "/rerank", {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, "`rank_fields`"),
        ("ranker", "/v1/rerank", {"query": "a", "documents": []}, "`documents` is empty"),
        ("ranker", "/v1/rerank", {"query": "a", "documents": ["b"], "top_n": 0}, "`top_n`"),
        ("ranker", "/v1/rerank", {"query": "a", "documents": ["b", "c " * 640]}, "Item 1 of `documents` has 644"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal_names_its_cause(served, name, path, body, cause):
    status, reply = served[name].server.request(path, body)
    assert status == 400 and cause in reply["error"]["message"]


def test_probe_pools_and_the_budget_cannot_be_made_to_split_a_text(served):
    server = served["embedder"].server
    assert server.request("/health_generate") == (200, None)
    assert server.request("/model_info")[1]["is_generation"] is False
    order, key = {"server_args": {"chunked_prefill_size": 64}}, {"Authorization": "Bearer admin"}
    with server.open("/set_internal_state", order, headers=key) as response:
        assert response.status == 400 and b"prompts are not split" in response.read()


def test_engine_encodes_a_list_of_any_length_in_order(reward):
    prompts = [[i % 300, i // 300, 9] for i in range(520)]
    replies = reward.server.encode(prompts)
    assert_near([reply["embedding"] for reply in replies], reward.model(torch.tensor(prompts)).logits)
    with pytest.raises(banyan.RequestError, match="from prompt 512: Item 8 of `input_ids` is empty"):
        reward.server.encode([*prompts, []])


@pytest.mark.parametrize("text", ["Good.<|im_end|>", "~" * 700], ids=["ends with padding", "is cut"])
def test_reward_is_read_where_transformers_reads_it(reward, text):
    inputs = reward.tokenizer(text, truncation=True, max_length=640, return_tensors="pt")
    assert_near(reward.server.encode(text)["embedding"], reward.model(**inputs).logits[0])


def test_reward_of_a_conversation(reward):
    messages = [*USER, {"role": "assistant", "content": "Good day."}]
    inputs = reward.tokenizer.apply_chat_template(messages, return_tensors="pt")
    assert_near(reward.server.request("/classify", messages=messages)["embedding"], reward.model(**inputs).logits[0])
    with pytest.raises(banyan.RequestError, match="one label, and this has 2"):
        reward.server.request("/v1/rerank", query="a", documents=["b"])
