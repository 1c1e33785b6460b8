"""Tiny language models, and settings that train them in a few steps."""

import torch

from adactflow.backbones.transformers_models import transformers_model
from tests.helpers import ROOT

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT_CONFIG = [
    str(ROOT / "configs/text.yaml"),
    {
        "data": {"init_args": {"context_length": 12, "batch_size": 8}},
        "model": {"backbone_args": {"name": "qwen3", "intermediate_size": 24, **SIZES}},
        "trainer": {"accelerator": "cpu", "limit_train_batches": 4, "val_check_interval": 1.0},
    },
]


def build_model(name="qwen3", vocabulary_size=256, **settings):
    settings = SIZES | {"n_inner" if name == "gpt2" else "intermediate_size": 24} | settings
    return transformers_model([12], vocabulary_size, name, **settings)


@torch.no_grad()
def compute_reference_loss(network, tokens, **inputs):
    """Return the mean loss that transformers computes itself."""
    return network.eval()(input_ids=tokens, **{"labels": tokens} | inputs).loss.item()
