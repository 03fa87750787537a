"""The fallback serves a multimodal class as its text model. What reads images and sound is left out."""

from typing import Any


def tower_names(model: Any) -> list[str]:
    """The modules beside the text model: towers and projectors. A model of text alone has none."""
    if model.config.get_text_config() is model.config:
        return []
    text_parts = {model.get_decoder(), model.get_output_embeddings()}
    if model.base_model in text_parts:
        return []
    names = {module: name for name, module in model.named_modules()}
    return [names[child] for child in model.base_model.children() if text_parts.isdisjoint(child.modules())]


def drop_towers(model: Any) -> None:
    """Frees their weights. The modules stay, since the model's code may ask for them."""
    for name in tower_names(model):
        model.get_submodule(name).to("meta")
