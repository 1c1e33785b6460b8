"""Call and check a causal language model, whether or not it is one of transformers."""

from typing import Any

import torch
from torch import Tensor, nn

from adactflow.errors import UsageError
from adactflow.modules import preserve_model_state

# Relative to the largest logit. A mixture of experts rounds differently when later tokens change.
MIN_CAUSALITY_TOLERANCE = 1e-4


def compute_logits(network: nn.Module, tokens: Tensor) -> Tensor:
    """Return (rows, positions, vocabulary) logits for `tokens` of shape (rows, positions)."""
    if not hasattr(network, "get_input_embeddings"):
        return network(tokens)
    check_context_length(network, tokens.shape[1])
    outputs = network(input_ids=tokens, use_cache=False, return_dict=True)
    return getattr(outputs, "logits", outputs)


def check_context_length(network: nn.Module, context_length: int) -> None:
    """A model with rotary positions would run beyond its limit, with a far higher loss."""
    config: Any = getattr(network, "config", None)
    position_count = getattr(config, "max_position_embeddings", None) or -1
    if 0 < position_count < context_length:
        raise UsageError(
            f"The context has {context_length:,} tokens, but {type(network).__name__} has only "
            f"{position_count:,} positions; lower context_length."
        )


def check_causal_model(
    network: nn.Module, vocabulary_size: int = 0, has_byte_tokens: bool = False
) -> None:
    """Raise unless `network` returns logits for the vocabulary that ignore any later token."""
    tokens = torch.tensor([[1, 1], [1, 0]], device=next(network.parameters()).device)
    name = type(network).__name__
    with preserve_model_state(network), torch.compiler.set_stance("force_eager"):
        logits = compute_logits(network.eval(), tokens)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != tokens.shape:
        raise UsageError(f"{name} must return logits of shape (rows, positions, vocabulary).")
    is_pretrained = bool(getattr(network, "name_or_path", ""))  # as transformers marks it
    if is_pretrained and has_byte_tokens and logits.shape[-1] != vocabulary_size:
        raise UsageError(
            f"The text is read as bytes, but the pretrained {name} has {logits.shape[-1]:,} "
            "tokens; set data.tokenizer to the model's tokenizer."
        )
    if logits.shape[-1] < vocabulary_size:
        raise UsageError(
            f"{name} has {logits.shape[-1]:,} tokens, but the data has {vocabulary_size:,}; set "
            "data.tokenizer to the model's tokenizer."
        )
    tolerance = max(4 * torch.finfo(logits.dtype).eps, MIN_CAUSALITY_TOLERANCE)
    first_logits = logits[:, 0]
    if (first_logits[0] - first_logits[1]).abs().max() > tolerance * first_logits.abs().max():
        raise UsageError(
            f"{name} is not causal: its logits depend on later tokens, so it would see its "
            "targets. Use a decoder, such as qwen3."
        )
