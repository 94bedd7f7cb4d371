"""Marks a batch of torch logits where they are. Under a key that picks, only the draws of each row reach the host."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from blockmark.marking.session import Picking, Session, bias_for
from blockmark.schemes.base import DRAW_BITS

NO_PICK = -1
# A draw first finds its group of this many tokens. A running total over the whole vocabulary takes longer.
_GROUP = 16


def pick_tokens(sessions: Sequence[Session], logits: torch.Tensor) -> np.ndarray:
    """Returns each row's token, or NO_PICK if its logits are no distribution. The sessions share a key.

    `logits` are final, and follow each session's history.
    """
    picking = Picking(sessions)
    draws = draw(logits, torch.from_numpy(picking.numbers).to(logits.device))
    return picking.choose(draws.numpy(force=True))


def draw(logits: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
    """Returns tokens of shape (rows, draws) from random numbers of shape (rows, draws, 2)."""
    chances = logits.softmax(1, dtype=torch.float32)
    if spare := -chances.shape[1] % _GROUP:
        chances = torch.nn.functional.pad(chances, (0, spare))
    groups = chances.view(len(chances), -1, _GROUP)
    chosen = _choose(groups.sum(2), numbers[:, :, 0])
    members = groups.gather(1, chosen[:, :, None].expand(-1, -1, _GROUP))
    tokens = chosen * _GROUP + _choose(members, numbers[:, :, 1:])[:, :, 0]
    return torch.where(chances[:, :1].isnan(), NO_PICK, tokens).int()


def _choose(chances: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
    """Draws along the last axis. Sums of whole numbers are exact, so a token with no chance is never drawn."""
    totals = (chances * (2**DRAW_BITS / chances.sum(-1, keepdim=True))).long().cumsum(-1)
    found = torch.searchsorted(totals, (numbers * totals[..., -1:]) >> DRAW_BITS, right=True)
    return found.clamp_(max=chances.shape[-1] - 1)  # only NaN can lead beyond


def leave_only(logits: torch.Tensor, tokens: np.ndarray) -> torch.Tensor:
    """Changes the logits in place, so that any sampler draws these tokens."""
    return logits.fill_(-math.inf).scatter_(1, torch.from_numpy(tokens).to(logits.device, torch.long)[:, None], 0.0)


def favoured_by(sessions: Sequence[Session]) -> np.ndarray:
    return np.stack([session.favoured() for session in sessions])


def biases(sessions: Sequence[Session], logits: torch.Tensor) -> torch.Tensor:
    """Returns what to add to logits that follow each session's history. The sessions share a key and end tokens."""
    packed = torch.from_numpy(favoured_by(sessions)).to(logits.device)
    places = torch.arange(8, dtype=torch.uint8, device=logits.device)
    width, known = logits.shape[1], sessions[0].mark.tokenizer.size
    favoured = ((packed[:, :, None] >> places) & 1).flatten(1).bool()
    # Padding makes logits wider than the vocabulary, and unused added tokens make them narrower.
    favoured = torch.nn.functional.pad(favoured, (0, width - favoured.shape[1]))
    temperatures = torch.tensor([[session.temperature] for session in sessions], device=logits.device)
    ends = [token for token in sessions[0].end_tokens if token < width]
    bias: torch.Tensor = bias_for(torch, sessions[0], favoured, logits.float(), temperatures, slice(known, None), ends)
    return bias
