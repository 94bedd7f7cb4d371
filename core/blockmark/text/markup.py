"""Undoes HTML tags, entities and e-mail quote prefixes. The result is as long as the text, so places still hold."""

import html
import re

# Takes the place of what is removed. Folding drops it.
_FILLER = "\u2060"
# Only known names are tags, so that "List<String>" and "a<b" stay text.
_BLOCKS = (
    "address|article|aside|blockquote|body|br|caption|center|dd|details|div|dl|dt|figcaption|figure|footer|h[1-6]|"
    "head|header|hr|html|li|main|nav|ol|p|pre|section|summary|table|tbody|td|tfoot|th|thead|title|tr|ul"
)
_INLINE = (
    "a|abbr|b|big|cite|code|del|em|font|i|img|ins|kbd|link|mark|meta|o:p|q|s|samp|small|span|strike|strong|sub|sup|"
    "time|tt|u|var|wbr"
)
# Each kind of markup has a longest form, which bounds the text that a stream holds back.
_INSIDE = "[^<>]{0,2000}+"
_ENTITY = "[A-Za-z0-9]{0,32}+"
_QUOTES = r">(?<![^\r\n]>) ?+(?:> ?+){0,7}+"
_WHOLE = (
    rf"<(?:/?(?ai:(?P<block>{_BLOCKS})|{_INLINE})(?:\s{_INSIDE}|/)?|!--{_INSIDE})>|&(?P<entity>#?{_ENTITY};)|{_QUOTES}"
)
_BEGUN = (
    rf"<(?:/?(?ai:{_BLOCKS}|{_INLINE})\s{_INSIDE}|!--{_INSIDE}|/?[A-Za-z0-9:]{{0,10}}/?|!-?)\Z|&#?{_ENTITY}\Z"
    rf"|{_QUOTES}\Z"
)
_MARKUP = re.compile(_WHOLE)
_BEGUN_OR_WHOLE = re.compile(f"(?P<begun>{_BEGUN})|{_WHOLE}")


def may_have_markup(text: str) -> bool:
    return "<" in text or "&" in text or ">" in text


def undo_markup(text: str, before: str = "\n") -> str:
    """Returns the text with a line end for each block's tag within a line, and filler for the rest of the markup.

    `before` is the character in front of the text, which tells whether that starts a line.
    """
    if not may_have_markup(text):
        return text
    return _MARKUP.sub(_undo, _as_context(before) + text)[1:]


def settled_length(text: str, before: str) -> int:
    """Returns the length of the text without its last characters, if more text could turn those into markup."""
    if may_have_markup(text):
        for match in _BEGUN_OR_WHOLE.finditer(_as_context(before) + text):
            if match["begun"]:
                return match.start() - 1
    return len(text)


def _as_context(before: str) -> str:
    return "\n" if before in "\r\n" else " "


def _undo(match: re.Match[str]) -> str:
    # A line end in front of a post would move all its tokens, which costs a block key most of its prior.
    ends_line = match["block"] and match.string[match.start() - 1] not in "\r\n"
    plain = html.unescape(match[0]) if match["entity"] else "\n" if ends_line else ""
    return plain.ljust(len(match[0]), _FILLER)
