"""Adds up the evidence of an author's posts, without their text. docs/statistics.md has the argument.

A post is reduced to a *sketch* where it is scored. A pool keeps only *runs*: the few posts that together look marked.
"""
