"""Undoes changes that leave a text looking the same but give it other tokens."""

import re
import unicodedata

# The bodies of regular-expression character classes.
SPACES = r"\u00a0\u1680\u2000-\u200a\u202f\u205f"
_ALWAYS_INVISIBLE = (
    r"\u00ad\u034f\u061c\u115f\u1160\u180e\u200b\u200e\u200f\u202a-\u202e\u2060-\u206f\u3164\ufeff\uffa0"
)
# These shape Arabic and Indic letters, emoji and flags, and mean nothing elsewhere.
_JOINERS = r"\u200c\u200d\ufe00-\ufe0f\U000e0000-\U000e01ef"
_JOINABLE = r"\u00a9\u00ae\u0600-\u109f\u1780-\u18af\u203c\u2049\u2122-\u2bff\U0001f000-\U0001faff"
INVISIBLE = _ALWAYS_INVISIBLE + _JOINERS

_CYRILLIC = (
    "\u0430a\u0441c\u0501d\u0435e\u04bbh\u0456i\u0458j\u04cfl\u043eo\u0440p\u051bq\u0455s\u051dw\u0445x"
    "\u0443y\u0410A\u0412B\u0421C\u0415E\u041dH\u0406I\u04c0I\u0408J\u041aK\u041cM\u041eO\u0420P\u051aQ"
    "\u0405S\u0422T\u051cW\u0425X\u0423Y\u04aeY"
)
_GREEK = (
    "\u03b1a\u03f2c\u03b9i\u03f3j\u03bak\u03bfo\u03c1p\u03c5u\u03bdv\u0391A\u0392B\u03f9C\u0395E\u0397H"
    "\u0399I\u039aK\u039cM\u039dN\u039fO\u03a1P\u03a4T\u03a7X\u03a5Y\u0396Z"
)
_OTHERS = "\u0251a\u0261g\u0570h\u0578n\u0585o\u057du"
_STYLED = map(chr, [*range(0xFF21, 0xFF3B), *range(0xFF41, 0xFF5B), *range(0x1D400, 0x1D6A4)])
_PAIRS = _CYRILLIC + _GREEK + _OTHERS
_LOOK_ALIKES = dict(zip(_PAIRS[::2], _PAIRS[1::2], strict=True)) | {
    letter: plain for letter in _STYLED if (plain := unicodedata.normalize("NFKC", letter)).isascii()
}
_TO_LATIN = str.maketrans(_LOOK_ALIKES)
_LOOK_ALIKE = _PAIRS[::2] + r"\uff21-\uff3a\uff41-\uff5a\U0001d400-\U0001d6a3"
_LATIN = r"A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u1e00-\u1eff"

_REPLACEMENTS = {
    **dict.fromkeys("\u2018\u2019\u201a\u201b", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u201f", '"'),
    **dict.fromkeys("\u0085\u2028\u2029", "\n"),
    **dict.fromkeys(map(chr, range(0xD800, 0xE000)), "\ufffd"),
}
_REPLACEABLE = re.compile(rf"[{SPACES}\u2018-\u201f\u0085\u2028\u2029\ud800-\udfff]")
_ANY_INVISIBLE = re.compile(f"[{INVISIBLE}]")
_ASCII = bytes(range(128))
_REMOVABLE = re.compile(rf"[{_ALWAYS_INVISIBLE}]+|(?<![{_JOINABLE}{_JOINERS}])[{_JOINERS}]+(?!\u20e3)")
_WIDE_SPACE_OUTSIDE_CJK = re.compile(r"\u3000(?=[!-\u052f])")
_ANY_LOOK_ALIKE = re.compile(f"[{_LOOK_ALIKE}]")
_LATIN_BESIDE_LOOK_ALIKE = re.compile(f"[{_LATIN}](?:(?=[{_LOOK_ALIKE}])|(?<=[{_LOOK_ALIKE}].))")
_LATIN_LOOKING = re.compile(f"[{_LATIN}{_LOOK_ALIKE}]+")
_WORD = re.compile(r"[^\W\d_]+")


def fold(text: str, disguised: bool = False) -> tuple[str, bool]:
    """The plain form of a text, and whether it ends in a passage that is disguised with look-alikes.

    `disguised` is that second result for the text before this one. A word made of look-alikes alone is
    Russian or Greek, unless it follows a word that mixes them with Latin letters.
    """
    if not text.isascii():
        # Most texts have only a few such characters, and searching those alone is many times quicker.
        unusual = text.encode(errors="surrogatepass").translate(None, _ASCII).decode(errors="surrogatepass")
        if _ANY_INVISIBLE.search(unusual):
            text = _REMOVABLE.sub("", text)
        for character in set(_REPLACEABLE.findall(unusual)):
            text = text.replace(character, _REPLACEMENTS.get(character, " "))
        if "\u3000" in text:
            text = _WIDE_SPACE_OUTSIDE_CJK.sub(" ", text)
        if not text.isascii():
            if not unicodedata.is_normalized("NFC", text):
                text = unusual = unicodedata.normalize("NFC", text)
            if disguised or (_ANY_LOOK_ALIKE.search(unusual) and _LATIN_BESIDE_LOOK_ALIKE.search(text)):
                text, disguised = _restore_latin_words(text, disguised)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text, disguised


def _restore_latin_words(text: str, disguised: bool) -> tuple[str, bool]:
    def restore(match: re.Match[str]) -> str:
        nonlocal disguised
        word = match[0]
        if not _LATIN_LOOKING.fullmatch(word):
            disguised = False
        elif _LATIN_BESIDE_LOOK_ALIKE.search(word):
            disguised = True
        return word.translate(_TO_LATIN) if disguised else word

    return _WORD.sub(restore, text), disguised
