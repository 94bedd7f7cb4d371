"""Fits weave's bets to what models really choose. No figure in the docs comes from these prompts."""
