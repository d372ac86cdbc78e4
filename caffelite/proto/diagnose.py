"""Saying what a file really is, when it is not what was asked for."""

import re

_HEAD = 4096
_IMPOSTORS = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the file itself; fetch it with `git lfs pull`",
    rb"(?i)\s*<(!doctype|html|head|\?xml|!--)": "is a web page; download the raw file instead",
    rb"PK\x03\x04|\x1f\x8b\x08": "is a compressed archive; unpack it first",
    rb"\xff\xfe|\xfe\xff": "is saved as UTF-16; save it as UTF-8",
}
_PROTOTXT = re.compile(rb"(?m)^[ \t]*(layers?\s*\{|(name|input|net|base_lr)\s*:)")


def impostor(content: bytes) -> str:
    """The rest of a sentence that starts with the file's name; empty if nothing is recognised."""
    head = content[:_HEAD].removeprefix(b"\xef\xbb\xbf")
    return next((verdict for pattern, verdict in _IMPOSTORS.items() if re.match(pattern, head)), "")


def why_unreadable(content: bytes, kind: str) -> str:
    """The same, for a binary file that gave nothing of use."""
    if not content:
        return "is empty"
    if b"\0" not in content[:_HEAD] and _PROTOTXT.search(content[:_HEAD]):
        return f"is a prototxt, not a {kind}; are the arguments swapped?"
    return impostor(content) or f"is not a {kind}, or is a truncated download or otherwise damaged"
