"""Prints a new recording.json: `python -m blockmark_stream.demo`."""

import sys

import msgspec

from blockmark import Block, Key
from blockmark.keys import DEMO_SECRET
from blockmark.text.tokenizer import load_tokenizer
from blockmark_stream.demo.recordings import record

MODEL = "openai-community/gpt2"

if __name__ == "__main__":
    key = Key.from_secret(DEMO_SECRET, load_tokenizer(MODEL).ref, Block.create())
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(record(MODEL, key, lambda _: None, 1))) + b"\n")
