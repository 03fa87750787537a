"""Random adapters, written by PEFT, which is also their oracle."""

import warnings

import torch

from checkpoints import load_reference


def write_adapter(folder, base, seed=0, safe=True, **settings):
    """Returns PEFT's model with the adapter. `base` is a checkpoint, or a model that becomes part of the result."""
    import peft  # late: it imports Triton, which the kernels' tests have to set up first

    settings = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | settings
    with warnings.catch_warnings(action="ignore"):
        base = base if isinstance(base, torch.nn.Module) else load_reference(base)
        model = peft.get_peft_model(base, peft.LoraConfig(**settings))
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.data.normal_(0, 0.4 * parameter.shape[-1] ** -0.5, generator=generator)
        model.save_pretrained(folder, safe_serialization=safe)
    return model.eval().requires_grad_(False)
