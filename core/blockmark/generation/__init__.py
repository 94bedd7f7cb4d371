"""Runs a Hugging Face model on prompts, with or without the mark. It needs torch."""

from blockmark.marking import marking
from blockmark.marking.extra import generate_extra

with generate_extra():
    from blockmark.generation.generator import Generator, Sampling

__all__ = ["Generator", "Sampling", "marking"]
