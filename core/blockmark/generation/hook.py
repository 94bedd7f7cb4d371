"""Attaches the mark to a user's own `model.generate()`."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from transformers import GenerationConfig, GenerationMixin, LogitsProcessor
from transformers.generation.configuration_utils import BaseWatermarkingConfig, GenerationMode

from blockmark.errors import ConfigError
from blockmark.generation.processor import BiasProcessor, SamplingProcessor
from blockmark.keys import Key, Keyring
from blockmark.schemes.base import BiasMarker
from blockmark.text.reader import reader_for
from blockmark.text.tokenizer import find_tokenizer, load_tokenizer


def marking(
    keyring: Keyring,
    payloads: int | Iterable[int] = 0,
    *,
    tokenizer: str | None = None,
) -> dict[str, Any]:
    """Keyword arguments that make `model.generate` mark its output. They may be reused.

    `payloads` is one id for all prompts, or one for each. The mark is that of the newest active key for
    the model's tokenizer. `tokenizer` is that tokenizer's folder or hub name, if it is not the model's.
    """
    if isinstance(payloads, torch.Tensor):
        payloads = payloads.tolist()
    ids = list(payloads) if isinstance(payloads, Iterable) else [payloads]
    keyring.marking_key()
    widest = max(keyring.detecting_keys(), key=lambda key: key.scheme.payload_count)
    return {"watermarking_config": _Marking(keyring, [*map(widest.check_payload, ids)], tokenizer)}


class _Marking(BaseWatermarkingConfig):
    """transformers asks this for a new processor in every call, so no state outlives one."""

    def __init__(self, keyring: Keyring, payloads: Sequence[int], tokenizer: str | None) -> None:
        self._keyring = keyring
        self._payloads = payloads
        self._tokenizer = tokenizer

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    # transformers prints and saves its configurations through these, and they must not show the keys.
    def to_dict(self) -> dict[str, Any]:
        return {"blockmark": True}

    def to_json_string(self) -> str:
        return '{"blockmark": true}\n'

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())

    def validate(self) -> None:
        if _variables_of(GenerationMixin.generate).get("kwargs", {}).get("cache_implementation") == "paged":
            raise ConfigError("continuous batching cannot carry the mark; use another cache_implementation")

    def construct_processor(self, vocab_size: int, device: object = None) -> LogitsProcessor:
        call = _variables_of(GenerationMixin.generate)
        if not {"generation_mode", "generation_config", "batch_size"} <= call.keys():
            raise ConfigError("marking works only inside transformers' own model.generate()")
        config: GenerationConfig = call["generation_config"]
        _refuse_unmarkable(call["generation_mode"])
        key, copies = self._key_for(call["self"].name_or_path)
        reader = reader_for(find_tokenizer(key.tokenizer, copies))
        if vocab_size < len(reader.tokenizer.pieces):
            raise ConfigError(f"the model has {vocab_size} tokens, too few for tokenizer {key.tokenizer.name}")
        prompts = call["batch_size"]
        if len(self._payloads) not in (1, prompts):
            raise ConfigError(f"got {len(self._payloads)} payloads for {prompts} prompts; give 1 or {prompts}")
        repeats = prompts // len(self._payloads) * (config.num_return_sequences or 1)
        payloads = [key.check_payload(payload) for payload in self._payloads for _ in range(repeats)]
        marker = key.scheme.marker(key.secret, reader.tokenizer)
        if not isinstance(marker, BiasMarker):
            refuse_greedy(config, key)
            return SamplingProcessor(marker, reader, payloads)
        ends = config.eos_token_id
        processor = BiasProcessor(
            marker,
            reader,
            payloads,
            temperature=(config.temperature or 1.0) if config.do_sample else 0.0,
            end_tokens=[end for end in ([ends] if isinstance(ends, int) else ends or []) if end < vocab_size],
        )
        # transformers would run it last. Its own `logits_processor` argument stays free for the user.
        chain = _variables_of(GenerationMixin._get_logits_processor)["processors"]
        samplers = (index for index, step in enumerate(chain) if type(step).__name__.endswith("LogitsWarper"))
        chain.insert(next(samplers, len(chain)), processor)
        return _Unchanged()

    def _key_for(self, model_name: str) -> tuple[Key, list[str]]:
        name = self._tokenizer or model_name
        if not name:  # a model built in memory names no tokenizer to compare with
            return self._keyring.marking_key(), []
        try:
            fingerprint = load_tokenizer(name).ref.fingerprint
        except ConfigError as error:
            raise ConfigError(f"{error}. Name the model's tokenizer with marking(tokenizer=...)") from None
        return self._keyring.marking_key(fingerprint), [name]


class _Unchanged(LogitsProcessor):
    def __call__(self, input_ids: Any, scores: Any) -> Any:
        return scores


def _refuse_unmarkable(mode: GenerationMode) -> None:
    if mode not in (GenerationMode.SAMPLE, GenerationMode.GREEDY_SEARCH):
        name = mode.value.replace("_", " ")
        raise ConfigError(f"{name} cannot carry the mark; use sampling or greedy decoding, with num_beams=1")


def refuse_greedy(config: GenerationConfig, key: Key) -> None:
    if not config.do_sample or config.top_k == 1 or config.top_p == 0 or config.min_p == 1:
        raise ConfigError(
            f"greedy decoding cannot carry the {key.scheme.name} mark, which lives in the sampler's choices; "
            "sample with a temperature above 0 and a top-k other than 1, or use a block or codebook key"
        )


def _variables_of(function: Any) -> dict[str, Any]:
    """The local variables of the innermost call of `function` that is in progress.

    transformers tells a watermark neither the decoding mode nor the model, and its only hook that does,
    `custom_generate`, drops the user's streamer and stop strings.
    """
    code, frame = inspect.unwrap(function).__code__, inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}
