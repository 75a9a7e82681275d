"""The result of one check."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    level: Literal["ok", "warning", "problem"]  # a problem stops runs; a warning limits them
    text: str
    remedy: str = ""
