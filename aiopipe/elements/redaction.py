"""Removes credentials from text and values that are displayed or saved."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from aiopipe.elements.records import get_attributes, is_record, set_attributes, shallow_copy
from aiopipe.elements.registry import encodings_by_class
from aiopipe.elements.structure import DICT_TYPES, rebuild_structure

REDACTED = "..."

_MAX_DEPTH = 100
# A quote ends a URL only before a delimiter, since RFC 3986 allows apostrophes in a query string.
_QUERY_TEXT = r"""(?:[^\s'"<>]|['"](?=[\w%&=]))*+"""
_QUOTED_TEXT = r"""b?(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_CREDENTIAL_NAME = r"(?:authorization|cookie|api[-_]?key|\w-(?:key|token|secret))"
_SUBSTITUTIONS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"(?<=://)[^/?\s]*@", ""),
        # SQLAlchemy accepts a password with an unescaped slash. Digits alone are a port.
        (r"(?<=://)[\w.-]++:(?!\d+\b)[^@:\s]*+@", ""),
        (rf"""((?:http|ws)s?://(?:(?!://)[^?\s'"<>])*+)\?{_QUERY_TEXT}""", r"\1"),
        # Outside HTTP, a question mark without `name=` is a glob wildcard or punctuation.
        (rf"\?[\w.%\[\]-]++={_QUERY_TEXT}", ""),
        (rf"""({_CREDENTIAL_NAME}['"](?:: |, )){_QUOTED_TEXT}""", rf"\1'{REDACTED}'"),
        (r"((?:authorization|cookie|api-key): )[^\r\n]+", rf"\1{REDACTED}"),
        (rf"(header value:? ){_QUOTED_TEXT}", rf"\1'{REDACTED}'"),
    )
]
_HEADERS_KEY = re.compile(r"(?:headers|hdrs|cookies)\Z", re.IGNORECASE)
_CREDENTIAL_KEY = re.compile(rf"{_CREDENTIAL_NAME}\Z", re.IGNORECASE)


def redact_text(text: str) -> str:
    """Remove the user, password and query string of each URL, and credential header values."""
    for pattern, replacement in _SUBSTITUTIONS:
        text = pattern.sub(replacement, text)
    return text


def redact_value(value: Any, depth: int = 0) -> Any:
    """Return a copy of `value` with its text redacted and its `headers` entries empty."""
    cls = type(value)
    if cls is str:
        return redact_text(value)
    if cls is bytes:
        return redact_text(value.decode("latin-1")).encode("latin-1")
    if depth > _MAX_DEPTH:
        raise RecursionError(f"the value nests deeper than {_MAX_DEPTH} levels")
    if isinstance(value, DICT_TYPES):
        return rebuild_structure(value, [_redact_entry(key, value[key], depth) for key in value])
    if cls in (list, set, frozenset):
        return cls([redact_value(item, depth + 1) for item in value])
    if cls is tuple and len(value) == 2:  # Headers are often a list of (name, value) pairs.
        return redact_value(value[0], depth + 1), _redact_entry(value[0], value[1], depth)
    if cls is tuple:
        return tuple([redact_value(item, depth + 1) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = zip(value._fields, value, strict=True)
        return rebuild_structure(value, [_redact_entry(name, item, depth) for name, item in fields])
    if is_record(cls) or (
        cls in encodings_by_class and encodings_by_class[cls].encode is get_attributes
    ):
        return set_attributes(shallow_copy(value), redact_value(get_attributes(value), depth))
    return value


def _redact_entry(key: Any, value: Any, depth: int) -> Any:
    if _holds_headers(key, value):
        return {}
    if isinstance(key, str) and isinstance(value, str | bytes) and _CREDENTIAL_KEY.search(key):
        return REDACTED
    return redact_value(value, depth + 1)


def _holds_headers(key: Any, value: Any) -> bool:
    is_container = isinstance(value, Mapping | list | tuple) or hasattr(value, "items")
    return is_container and isinstance(key, str) and _HEADERS_KEY.search(key) is not None


def redact_error_message(error: BaseException) -> str:
    """Return `str(error)` redacted, also of the error's own headers whatever their names."""
    message = str(error)
    for name, value in vars(error).items():
        if _holds_headers(name, value) and value:
            message = message.replace(repr(value), REDACTED)
    return redact_text(message)


def redact_identity(value: Any) -> Any:
    """Replace text that contains credentials with text that still differs when they differ.

    The result is stored in checkpoints. Applying the function again leaves it unchanged.
    """
    if type(value) not in (str, bytes) or redact_value(value) == value:
        return value
    return f"redacted, digest {hashlib.sha256(ascii(value).encode()).hexdigest()[:16]}"
