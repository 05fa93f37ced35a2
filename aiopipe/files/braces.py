"""Brace notation as WebDataset and shells have it: `shard-{000..012}.tar`, `{train,test}.csv`."""

import functools
import itertools
import math
import re
from collections.abc import Sequence

from aiopipe.files.urls import is_http

MAX_MEMBER_COUNT = 10_000_000
MAX_DEPTH = 100
_RANGE = re.compile(r"([0-9]+)\.\.([0-9]+)(?:\.\.([1-9][0-9]*))?")


@functools.lru_cache(maxsize=8)  # A restore looks up a member for each buffered path.
def expand_braces(pattern: str) -> Sequence[str]:
    """Return the members of `pattern` in order, or `pattern` alone if it has no range or list.

    Raises:
        ValueError: If there are more than `MAX_MEMBER_COUNT` members or `MAX_DEPTH` levels.
    """
    # A query string may hold JSON.
    path, separator, query = pattern.partition("?") if is_http(pattern) else (pattern, "", "")
    return [member + separator + query for member in _expand_text(path)]


def _expand_text(text: str) -> list[str]:
    factors: list[list[str]] = []
    literal_start = 0
    start = text.find("{")
    while start >= 0:
        end, alternatives = _split_group(text, start)
        if members := _expand_group(alternatives):
            factors += [[text[literal_start:start]], members]
            literal_start = end
        start = text.find("{", max(start + 1, literal_start))
    factors.append([text[literal_start:]])
    _check_member_count(math.prod(map(len, factors)))
    return list(map("".join, itertools.product(*factors)))


def _split_group(text: str, start: int) -> tuple[int, list[str]]:
    """Return the end of the group that opens at `start`, and its comma-separated parts."""
    alternatives = []
    part_start = start + 1
    depth = 0
    for index, character in enumerate(text[start:], start):
        depth += (character == "{") - (character == "}")
        if depth > MAX_DEPTH:
            raise ValueError(f"the braces in paths must nest at most {MAX_DEPTH} levels deep")
        if depth == 0 or (depth == 1 and character == ","):
            alternatives.append(text[part_start:index])
            part_start = index + 1
        if depth == 0:
            return index + 1, alternatives
    return start, []


def _expand_group(alternatives: list[str]) -> list[str]:
    """Return no members if the braces are literal."""
    if len(alternatives) != 1:
        return [member for text in alternatives for member in _expand_text(text)]
    match = _RANGE.fullmatch(alternatives[0])
    if not match:
        return []
    first = int(match[1])
    last = int(match[2])
    step = int(match[3] or 1)
    _check_member_count(abs(last - first) // step + 1)
    bounds = match.group(1, 2)
    is_padded = any(len(bound) > 1 and bound.startswith("0") for bound in bounds)
    width = max(map(len, bounds)) if is_padded else 0
    numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    return [str(number).zfill(width) for number in numbers]


def _check_member_count(count: int) -> None:
    if count > MAX_MEMBER_COUNT:
        raise ValueError(
            f"the braces in paths must expand to at most {MAX_MEMBER_COUNT} members, got {count}"
        )
