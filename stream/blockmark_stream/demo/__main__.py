"""Prints a new recording.json: `python -m blockmark_stream.demo`."""

import sys

import msgspec

from blockmark.keys import DEMO_SECRETS
from blockmark_stream.demo.recordings import record

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    recording, _ = record(MODEL, DEMO_SECRETS, lambda _: None, seed=1)
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(recording)) + b"\n")
