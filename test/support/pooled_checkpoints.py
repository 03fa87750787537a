"""Tiny random embedders and classifiers, written by transformers, each with the model that was written."""

import json
import string

import torch
import transformers

from checkpoints import TINY, VOCAB_SIZE, randomize, write_tokenizer

ENCODER = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 96}
ENCODER |= {"num_hidden_layers": 2, "num_attention_heads": 4}
HEADS = {
    "bare": transformers.AutoModel,
    "causal": transformers.AutoModelForCausalLM,
    "masked": transformers.AutoModelForMaskedLM,
    "classifier": transformers.AutoModelForSequenceClassification,
}


def write_model(folder, family, head, **settings):
    is_encoder = "bert" in family
    settings = {"max_position_embeddings": 640} | settings
    config = transformers.AutoConfig.for_model(family, **(ENCODER if is_encoder else TINY) | settings)
    model = HEADS[head].from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    randomize(model)
    model.save_pretrained(folder)
    (write_word_pieces if is_encoder else write_tokenizer)(folder)
    return model


def write_word_pieces(folder):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_letters, *string.punctuation]
    pieces += [f"##{letter}" for letter in string.ascii_letters]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    transformers.BertTokenizer(vocab, do_lower_case=False).save_pretrained(folder)


def write_modules(folder, *modules, **text_settings):
    """sentence-transformers' files. A module is its class's name and its settings."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, settings) in enumerate(modules, 1):
        path = f"{index}_{kind}"
        listed.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
        if settings:
            (folder / path).mkdir(exist_ok=True)
            (folder / path / "config.json").write_text(json.dumps(settings))
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "sentence_bert_config.json").write_text(json.dumps(text_settings))


def states_of(model, token_ids):
    return model.base_model(torch.tensor([token_ids])).last_hidden_state[0]


def unit(vector):
    return vector / vector.norm()


def assert_near(found, expected, tolerance=1e-4):
    torch.testing.assert_close(torch.as_tensor(found, dtype=torch.float32), expected, atol=tolerance, rtol=tolerance)
