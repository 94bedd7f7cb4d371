"""Blockmark's commands and services. docs/architecture.md follows one event through them."""
