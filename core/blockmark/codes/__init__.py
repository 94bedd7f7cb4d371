"""Error-correcting codes for the block scheme. galois builds them, and stays off the default path of detection."""

from blockmark.codes.code import DEFAULT_CODE, Code
from blockmark.codes.decoding import decoder_for
from blockmark.codes.families import build_code

__all__ = ["DEFAULT_CODE", "Code", "build_code", "decoder_for"]
