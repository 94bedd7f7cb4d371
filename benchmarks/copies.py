"""The forms that a post takes when it is copied and pasted."""

import functools
import html
import re
import textwrap

from markdown_it import MarkdownIt


def wrapped(text, width):
    return "\n".join(textwrap.fill(line, width) for line in text.split("\n"))


def quoted(text):
    return textwrap.indent(wrapped(text, 70), "> ", lambda _: True)


def as_html(text):
    """As Mastodon serves a post: paragraphs, line breaks, entities, and a link for each hashtag."""
    link = r'<a href="https://example.org/tags/\1" class="mention hashtag" rel="tag">#<span>\1</span></a>'
    linked = re.sub(r"(?<![&\w])#(\w+)", link, html.escape(text))
    return "".join(f"<p>{paragraph}</p>" for paragraph in linked.split("\n\n")).replace("\n", "<br />")


def as_rendered(text):
    """What a browser copies from rendered Markdown, which lacks its markers, list numbers and links' targets."""
    return html.unescape(re.sub(r"<[^>]*>", "", MarkdownIt("commonmark", {"html": False}).render(text)))


COPIES = {
    "Lower case": str.lower,
    "Upper case": str.upper,
    "Title case": str.title,
    **{f"Wrapped at {width} columns": functools.partial(wrapped, width=width) for width in (32, 48, 72)},
    "Quoted in an e-mail": quoted,
    "HTML": as_html,
    "Markdown, copied as rendered": as_rendered,
}
