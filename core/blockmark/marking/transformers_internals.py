"""Holds every use of transformers' private names, and raises an error whenever one of them is missing.

transformers tells a watermark neither the decoding mode nor the model, and its only hook that does, `custom_generate`,
drops the user's streamer and stop strings. So these functions read the local variables of the calls in progress.
"""

import inspect
from typing import Any, NamedTuple

import transformers
from transformers import GenerationConfig, GenerationMixin, LogitsProcessor, Pipeline, StoppingCriteria
from transformers.generation import logits_process
from transformers.generation.configuration_utils import BaseWatermarkingConfig, GenerationMode

from blockmark.errors import ConfigError

__all__ = ["BaseWatermarkingConfig", "GenerationMode"]

_WARPER = "LogitsWarper"
_KNOWN_WARPERS = ("Temperature", "TopH", "TopK", "TopP", "MinP", "Typical", "Epsilon", "Eta")


class GenerateCall(NamedTuple):
    """Describes the call of `model.generate` that is in progress."""

    model_name: str
    config: GenerationConfig
    mode: GenerationMode
    prompts: int


class PipelineCall(NamedTuple):
    """Describes a pipeline's call on a list of prompts, which it hands to `model.generate` in batches."""

    identity: object
    """It is the same for all batches of one call, and is dropped when that call ends."""
    prompts: int


def generate_call() -> GenerateCall:
    """Describes the call of `generate` that is building its logits processors."""
    variables = _variables_of(GenerationMixin, "generate")
    if variables is None:
        raise ConfigError("marking works only inside transformers' own model.generate()")
    return GenerateCall(
        model_name=variables["self"].name_or_path,
        config=variables["generation_config"],
        mode=variables["generation_mode"],
        prompts=variables["batch_size"],
    )


def is_batching_continuously() -> bool:
    """Says whether a call of `generate` is in progress and hands its work to continuous batching."""
    variables = _variables_of(GenerationMixin, "generate")
    return variables is not None and variables["kwargs"].get("cache_implementation") == "paged"


def is_saving() -> bool:
    """Says whether a generation config is being saved."""
    return _variables_of(GenerationConfig, "save_pretrained") is not None


def is_in_pipeline() -> bool:
    """Says whether a pipeline is running the model."""
    return _variables_of(Pipeline, "forward") is not None


def pipeline_call() -> PipelineCall | None:
    """Describes the pipeline's call in progress, or returns None if its prompts do not come from a list."""
    variables = _variables_of(Pipeline, "__call__")
    # For a generator or a dataset, that call has returned before the model runs.
    if variables is None or not isinstance(variables["inputs"], list):
        return None
    return PipelineCall(identity=variables["final_iterator"], prompts=len(variables["inputs"]))


def watch_tokens(watcher: StoppingCriteria) -> None:
    """Adds to the stopping criteria of the decoding loop that is running. Only they see a text's last token."""
    variables = _variables_of(GenerationMixin, "_sample")
    if variables is None:
        raise _missing("call of _sample")
    variables["stopping_criteria"].append(watcher)


def insert_before_warpers(processor: LogitsProcessor) -> None:
    """Puts a processor before temperature, top-k and the like in the list that transformers is building."""
    variables = _variables_of(GenerationMixin, "_get_logits_processor")
    if variables is None:
        raise _missing("call of _get_logits_processor")
    names = {name + _WARPER for name in _KNOWN_WARPERS} | {name for name in dir(logits_process) if _WARPER in name}
    warpers = tuple(_attribute(logits_process, name) for name in names)
    chain = variables["processors"]
    place = next((index for index, step in enumerate(chain) if isinstance(step, warpers)), len(chain))
    chain.insert(place, processor)


class SynthIdOverCandidates(logits_process.SynthIDTextWatermarkLogitsProcessor):
    """Takes the scores of `candidates`, of shape (batch, n), in place of the whole vocabulary's.

    The evaluation compares Blockmark with it.
    """

    def __init__(self, **settings: Any) -> None:
        _attribute(logits_process.SynthIDTextWatermarkLogitsProcessor, "_compute_keys")
        super().__init__(**settings)
        self.candidates: Any = None

    def _compute_keys(self, n_minus_1_grams: Any, indices: Any) -> Any:
        return super()._compute_keys(n_minus_1_grams, self.candidates)


class _Variables(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise _missing(f"variable {name}")


def _variables_of(owner: type, method: str) -> _Variables | None:
    """Returns the local variables of the method's innermost call, or None if it is not running."""
    code = inspect.unwrap(_attribute(owner, method)).__code__
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return None if frame is None else _Variables(frame.f_locals)


def _attribute(owner: Any, name: str) -> Any:
    """Returns a class's or a module's own attribute. An inherited one would be another function."""
    if name not in vars(owner):
        raise _missing(f"{owner.__name__}.{name}")
    return getattr(owner, name)


def _missing(what: str) -> ConfigError:
    return ConfigError(
        f"transformers {transformers.__version__} has no {what}, which marking relies on; "
        "install a version that blockmark[generate] allows"
    )
