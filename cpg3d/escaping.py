"""Escaping of text for a terminal. File names, ids and classes can contain any character."""

import re

CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""C0 and C1 controls, Unicode's line separators and bidirectional overrides, and a file name's undecodable bytes."""


def escape_line(text: str) -> str:
    """Return `text` as one line, with each control character as its Python escape sequence."""
    return CONTROL_CHARACTER_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_lines(text: str) -> str:
    """Apply `escape_line` to each line of `text`."""
    return "\n".join(map(escape_line, text.split("\n")))
