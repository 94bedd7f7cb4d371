"""The logits processor, which runs beside the model. It calls into vLLM's V2 sampler interface."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from blockmark import BlockmarkError, ConfigError, Key, Keyring, Session
from blockmark.marking import device
from blockmark.marking.session import mark_for
from blockmark_stream.vllm import MIDDLEWARE, tickets
from blockmark_stream.vllm.settings import Settings, check_engine, tokenizer_of

Rows = NDArray[np.intp]

# A slot's group is one of these, or the number of its key.
_NO_TICKET, _UNMARKED = -2, -1
_FILTERS = np.dtype([("temperature", "f4"), ("top_k", "i4"), ("top_p", "f4"), ("min_p", "f4")])

_log = logging.getLogger(f"vllm.{__name__}")


class MarkProcessor(LogitsProcessor):
    """Adds each row's bias, or applies the request's own filters, picks, and leaves vLLM's sampler that one token."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        check_engine(vllm_config)
        self._states, self._tokenizer = req_states, tokenizer_of(vllm_config)
        self._keys_path = Path(Settings.from_environment().keys)
        self._end_tokens = _end_tokens_of(vllm_config.model_config)
        self._keys: dict[str, Key] = {}
        self._key_numbers: dict[str, int] = {}
        self._sessions: dict[int, Session] = {}
        self._groups = np.full(req_states.max_num_reqs, _NO_TICKET)
        self._filters = np.zeros(req_states.max_num_reqs, _FILTERS)
        Keyring.load(self._keys_path).marking_key(self._tokenizer.ref.fingerprint)
        self._warm_up()

    def _warm_up(self) -> None:
        """Compiles the kernels before any request waits for them, also if a key that picks comes only later."""
        session = Session(mark_for(Key.generate(self._tokenizer.ref.name), self._tokenizer), 0)
        session.pick(self._tokenizer.encode(["one two three " * 9])[0], [0.0])

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        if tickets.signed_ticket_in(sampling_params) is None:
            raise ValueError(f"this request has not passed Blockmark's middleware; give vLLM --middleware {MIDDLEWARE}")

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        """It is also called for vLLM's warm-up, and again after a preemption."""
        params, vocabulary = sampling_params, self._states.vocab_size
        top_k = params.top_k if 0 < params.top_k < vocabulary else vocabulary
        self._filters[req_idx] = params.temperature, top_k, params.top_p, params.min_p
        self._sessions.pop(req_idx, None)
        try:
            self._groups[req_idx] = self._admit(req_idx, params)
        except BlockmarkError as error:  # raising would stop the engine for everyone
            _log.error("Blockmark ends a request without text: %s", error)
            self._groups[req_idx] = _NO_TICKET
        return bool(self._groups[req_idx] != _UNMARKED)

    def _admit(self, slot: int, params: Any) -> int:
        if (signed := tickets.signed_ticket_in(params)) is None:
            return _NO_TICKET
        if (verified := tickets.verify(signed, self._find_key)) is None:
            raise ConfigError(f"its ticket is under no key of {self._keys_path}")
        ticket, key = verified
        if ticket.payload is None:
            return _UNMARKED
        self._sessions[slot] = Session(
            mark_for(key, self._tokenizer),
            ticket.payload,
            temperature=0 if params.top_k == 1 else params.temperature,
            end_tokens=self._end_tokens,
            seed=tickets.seed_of(ticket, key, params.seed),
        )
        return self._key_numbers.setdefault(key.id, len(self._key_numbers))

    def _find_key(self, key_id: str) -> Key | None:
        """The middleware follows the keyring and chooses. A key stays known here, for requests that it has begun."""
        if key_id not in self._keys:
            self._keys |= {key.id: key for key in Keyring.load(self._keys_path).keys}
        return self._keys.get(key_id)

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        layout = (ctx.expanded_idx_mapping, ctx.expanded_local_pos, ctx.pos, ctx.input_ids)
        slots, depths, positions, inputs = torch.stack([part.long() for part in layout]).numpy(force=True)
        groups = self._groups[slots]
        if len(refused := np.flatnonzero(groups == _NO_TICKET)):
            logits[refused] = device.leave_only(logits[refused], np.full(len(refused), self._end_tokens[0]))
        # Earlier rows are chunks of a prompt, whose tokens vLLM throws away. So are drafts of no token.
        wanted = (groups >= 0) & (positions + 1 - depths >= self._states.prefill_len.np[slots]) & (inputs >= 0)
        places = positions - self._states.prompt_len.np[slots]
        # A request's drafts follow its first row, in order.
        rows = np.flatnonzero(wanted & (depths == 0))
        while len(rows):
            self._follow(slots[rows], places[rows], inputs[rows])
            going_on = []
            for group in np.unique(groups[rows]):
                own = rows[groups[rows] == group]
                picks, after = self._mark(logits, own, slots[own]), np.minimum(own + 1, len(slots) - 1)
                is_draft = wanted[after] & (depths[after] == depths[own] + 1)
                # A draft that differs from the pick is rejected, and all that follow it.
                going_on.append(after[is_draft if picks is None else is_draft & (inputs[after] == picks)])
            rows = np.concatenate(going_on)
        return logits

    def _follow(self, slots: Rows, places: Rows, inputs: Rows) -> None:
        """Gives each session its row's input, which has this place among the generated tokens."""
        for slot, place, token in zip(slots.tolist(), places.tolist(), inputs.tolist(), strict=True):
            history = self._sessions[slot].history
            if place > len(history.written):  # it has been preempted
                start = int(self._states.prompt_len.np[slot])
                history.follow(self._states.all_token_ids.gpu[slot, start : start + place].long().numpy(force=True))
            if place >= 0:
                history.put(place, token)

    def _mark(self, logits: torch.Tensor, rows: Rows, slots: Rows) -> NDArray[np.int32] | None:
        """Changes some rows that share a key. Returns their picks, if that key picks."""
        sessions, picks = [self._sessions[slot] for slot in slots.tolist()], None
        is_whole = len(rows) == len(logits)
        own = logits if is_whole else logits[rows]
        if sessions[0].picks:
            picks = device.pick_tokens(sessions, _filtered(own, self._filters[slots]))
            picks[picks == device.NO_PICK] = self._end_tokens[0]
            device.leave_only(own, picks)
        else:
            own += device.biases(sessions, own)
        if not is_whole:
            logits[rows] = own
        return picks


def _filtered(logits: torch.Tensor, filters: NDArray[Any]) -> torch.Tensor:
    """Does what vLLM's sampler would do after this processor, in its order. It may change `logits`."""

    def unless_all(name: str, neutral: float) -> torch.Tensor | None:
        return None if (filters[name] == neutral).all() else torch.tensor(filters[name].copy(), device=logits.device)

    if (temperature := unless_all("temperature", 1)) is not None:
        logits /= temperature[:, None]
    if (min_p := unless_all("min_p", 0)) is not None:
        logits.masked_fill_(logits < (logits.amax(1) + min_p.log())[:, None], -torch.inf)
    kept: torch.Tensor = apply_top_k_top_p(logits, unless_all("top_k", logits.shape[1]), unless_all("top_p", 1))
    return kept


def _end_tokens_of(model: Any) -> list[int]:
    ends = model.try_get_generation_config().get("eos_token_id", getattr(model.hf_text_config, "eos_token_id", None))
    if ends is None:
        raise ConfigError("the model names no eos_token_id, with which Blockmark ends a request that it cannot mark")
    return list(ends) if isinstance(ends, list) else [ends]
