"""Continue a prompt with a causal language model of transformers."""

import math
import os
from pathlib import Path
from typing import Any

import torch

from adactflow.data.text.corpus import read_chunks
from adactflow.data.text.tokenization import restore_tokenizer
from adactflow.errors import UsageError, check_count
from adactflow.tasks.base import SupervisedModule

# When the context is full, this fraction of it is kept. Positions then start again from 0, so the
# kept tokens are recomputed, and the rest of the context uses the attention cache.
KEPT_CONTEXT_FRACTION = 0.75
MIN_SAMPLING_TEMPERATURE = 1e-5  # lower ones decode greedily, since the logits could overflow


class TextGenerator:
    def __init__(self, trained: SupervisedModule) -> None:
        assert trained.description is not None
        self.trained = trained
        (self.context_length,) = trained.description.input_shape
        self.tokenizer = restore_tokenizer(trained.description.tokenizer)

    def continue_prompt(
        self, prompt: str, max_new_tokens: int, temperature: float, seed: int
    ) -> str:
        """Return the text that follows `prompt`, leaving the caller's generators as they were."""
        check_count("max_new_tokens", max_new_tokens)
        check_count("seed", seed, 0)
        if not (isinstance(temperature, int | float) and 0 <= temperature < math.inf):
            raise UsageError(f"temperature must be a number of at least 0, got {temperature!r}.")
        prompt_ids = self.tokenizer.encode(prompt)[-self.context_length :]
        device = self.trained.device
        with torch.random.fork_rng([] if device.type == "cpu" else None):
            torch.manual_seed(seed % 2**64)
            context_ids = prompt_ids or [self.tokenizer.start_id]
            new_ids = self._generate_tokens(context_ids, max_new_tokens, temperature)
        # Decoded by itself, a continuation can lose its leading space.
        prompt_length = len(self.tokenizer.decode(prompt_ids))
        continuation = self.tokenizer.decode(prompt_ids + new_ids)[prompt_length:]
        return continuation.removesuffix("\N{REPLACEMENT CHARACTER}")  # an incomplete character

    def _generate_tokens(self, prompt_ids: list[int], count: int, temperature: float) -> list[int]:
        token_ids, stop_length = list(prompt_ids), len(prompt_ids) + count
        while len(token_ids) < stop_length:
            window = token_ids
            if len(window) > self.context_length:
                window = window[-math.ceil(KEPT_CONTEXT_FRACTION * self.context_length) :]
            # The last new token is not an input, and so needs no position.
            new_count = min(stop_length - len(token_ids), self.context_length + 1 - len(window))
            token_ids += self._generate_in_context(window, new_count, temperature)
            if token_ids[-1] == self.tokenizer.end_of_text_id:
                return token_ids[len(prompt_ids) : -1]
        return token_ids[len(prompt_ids) :]

    def _generate_in_context(self, window: list[int], count: int, temperature: float) -> list[int]:
        network: Any = self.trained.network
        if not hasattr(network, "generate"):
            raise UsageError(
                f"{type(network).__name__} has no generate method; predict needs a causal model "
                "of transformers."
            )
        vocabulary_size = self.tokenizer.vocabulary_size

        def mask_unknown_tokens(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            logits[:, vocabulary_size:] = -math.inf  # an embedding may have spare rows
            return logits

        sampling: dict[str, Any] = {"do_sample": temperature >= MIN_SAMPLING_TEMPERATURE}
        if sampling["do_sample"]:
            sampling |= {"temperature": float(temperature), "top_k": 0}
        inputs = torch.tensor([window], device=self.trained.device)
        outputs = network.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=count,
            use_cache=True,
            eos_token_id=self.tokenizer.end_of_text_id,
            pad_token_id=self.tokenizer.start_id,
            logits_processor=[mask_unknown_tokens],
            **sampling,
        )
        return outputs[0, len(window) :].tolist()


def read_prompt(prompt: object) -> str:
    """Return `prompt`, or the text of the file that a path object names."""
    if isinstance(prompt, os.PathLike):
        return b"".join(read_chunks(Path(prompt).expanduser())).decode()
    if not isinstance(prompt, str):
        raise UsageError(f"A prompt must be a string or a Path, got a {type(prompt).__name__}.")
    try:
        prompt.encode()
    except UnicodeEncodeError as error:  # how Python passes on a flag in another encoding
        raise UsageError(f"The prompt is not UTF-8 text, at character {error.start}.") from error
    return prompt
