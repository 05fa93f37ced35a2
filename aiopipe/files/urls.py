"""Classification of paths and URLs, and redaction of the secrets in URLs."""

import os
import re

_URL = re.compile(r"(?:[a-z][\w+.-]+::)*(?!file://)[a-z][\w+.-]+://", re.IGNORECASE)
_USER = re.compile(r"(?<=://)[^/?\s]*@")
_HTTP_QUERY = re.compile(r"(https?://[^?]*)\?.*", re.IGNORECASE | re.DOTALL)
_OTHER_QUERY = re.compile(r"\?[\w.%-]+=.*", re.DOTALL)  # Any other question mark is a wildcard.


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a URL for fsspec. A `file://` URL is local."""
    return _URL.match(os.fspath(path)) is not None


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def to_local_path(path: str | os.PathLike[str]) -> str:
    """Convert a local path or `file://` URL to the form that `open` accepts."""
    path = os.fspath(path)
    if not path.lower().startswith("file:/"):
        return os.path.expanduser(path)
    from urllib.request import url2pathname  # Slow to import, and seldom needed.

    # `?` is a wildcard and `#` part of a name: a file has no query or fragment.
    return url2pathname(path.replace("?", "%3F").replace("#", "%23"), require_scheme=True)


def redact_url(path: str | os.PathLike[str]) -> str:
    """Return a URL without its user, password and query string. A local path is unchanged."""
    path = os.fspath(path)
    if not is_remote(path):
        return path
    # Not `redact_text`, which ends a query string at a space. Here it runs to the end of `path`.
    return _OTHER_QUERY.sub("", _HTTP_QUERY.sub(r"\1", _USER.sub("", path)))
