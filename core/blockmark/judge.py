"""Joins what each pass says of a text into one result."""

from collections.abc import Sequence

from blockmark.checks import Check, Pass
from blockmark.issued import Issued
from blockmark.result import Result, Verdict
from blockmark.schemes.base import BLOCK_MAP_LENGTH, Reading
from blockmark.schemes.paper_rule import PaperRule


class Judge:
    def __init__(self, alpha: float, issued: Issued, paper: PaperRule | None) -> None:
        self._alpha, self._issued, self._paper = alpha, issued, paper

    def result(
        self, passes: Sequence[Pass], readings: Sequence[Reading], parts: int, *, final: bool, one_form: bool = False
    ) -> Result:
        """Returns the result of the strongest reading.

        Alpha is cut into equal `parts`, one for each key and look, and a pass has its share of one part.
        It has all of that part if the text is known to have only `one_form`, which no key has a say in.
        """
        strongest, long_enough = 0.0, not readings
        lead, lead_evidence, leader = readings[0] if readings else Reading(), 0.0, 0
        for index, (one, reading) in enumerate(zip(passes, readings, strict=True)):
            evidence = reading.evidence * (1.0 if one_form else one.share)
            strongest = max(strongest, evidence)
            long_enough |= reading.tokens >= one.check.scorer.shortest
            if reading.spans and (evidence > lead_evidence or not lead.spans):
                lead, lead_evidence, leader = reading, evidence, index
        # Whole texts as short as that are not scored, and a stream must end as they do.
        scored = long_enough or lead.blocks > 0
        p_value = float(f"{parts / strongest:.4g}") if scored and strongest > parts else 1.0
        flagged = self._paper.accepts(lead.blocks_matched, lead.blocks) if self._paper else p_value <= self._alpha
        verdict: Verdict = "pending" if not final else "not_detected" if long_enough else "too_short"
        check = passes[leader].check if flagged else None
        payload = self._nameable(check, lead) if check else None
        return Result(
            final=final,
            verdict="watermarked" if check else verdict,
            p_value=p_value,
            tokens=lead.tokens,
            key_id=check.key.id if check else None,
            scheme=check.key.scheme.name if check else None,
            payload=payload,
            payload_confidence=None if payload is None else lead.payload_confidence,
            label=self._issued.label(check.key.issuer, payload) if check and payload is not None else None,
            blocks=lead.blocks,
            blocks_matched=lead.blocks_matched,
            match_ratio=round(lead.blocks_matched / lead.blocks, 4) if lead.blocks else None,
            block_map=lead.block_map or "0" * min(lead.blocks, BLOCK_MAP_LENGTH),
            spans=lead.spans if check else (),
            issuer=check.key.issuer if check else None,
        )

    def _nameable(self, check: Check, reading: Reading) -> int | None:
        """Returns the reading's payload, unless the issuer's list and the text's opening list both lack it."""
        if reading.payload is None:
            return None
        payload = int(reading.payload)
        if self._issued.lacks(check.key.issuer, payload) and (check.issued is None or payload not in check.issued):
            return None
        return payload
