"""Trees and tables for a terminal. Users' names and values in them stay text."""

import re
from collections.abc import Sequence

_MAX_LABEL_LENGTH = 60


def escape_control_characters(text: str) -> str:
    """Return `text` with every unprintable character escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def truncate_label(label: str) -> str:
    """Return `label`, escaped and truncated to fit in a table."""
    text = escape_control_characters(label)
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 1]}…"


def get_consumer_prefix(prefix: str) -> str:
    """Return the prefix of the stage that consumes the stage at `prefix`."""
    return re.sub(r"(\[\d+\])+$", "", prefix.rpartition("::")[0])


def format_tree(stages: Sequence[tuple[str, str]]) -> list[str]:
    """Return a line for each `(prefix, label)` of `stages`, which must be in pre-order.

    Only a stage with several inputs indents them.
    """
    inputs: dict[str, list[str]] = {}
    for prefix, _ in stages:
        inputs.setdefault(get_consumer_prefix(prefix), []).append(prefix)
    margins: dict[str, str] = {}
    lines = []
    for prefix, label in stages:
        consumer_prefix = get_consumer_prefix(prefix)
        margin = margins.get(consumer_prefix, "")
        siblings = inputs[consumer_prefix]
        first, rest = ("└─ ", "   ") if prefix == siblings[-1] else ("├─ ", "│  ")
        if len(siblings) == 1:
            first = rest = ""
        margins[prefix] = margin + rest
        lines.append(margin + first + escape_control_characters(label))
    return lines


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, left: int = 1) -> str:
    """Format a table without its empty columns. The first `left` columns are left-aligned."""
    columns = [index for index in range(len(header)) if index == 0 or any(r[index] for r in rows)]
    widths = {index: max(len(row[index]) for row in (header, *rows)) for index in columns}
    lines = (
        "  ".join(
            format(row[i], f"{'<' if i < left else '>'}{widths[i]}") for i in columns
        ).rstrip()
        for row in (header, *rows)
    )
    return "\n".join(lines)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1000
    return f"{count:.1f} GB"


def format_duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
