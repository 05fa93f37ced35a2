"""A pipeline as a tree for a terminal, and as a diagram for a notebook."""

__lazy_modules__ = ["html", "unicodedata"]

import html
import unicodedata

from aiopipe.core.plan import Plan, walk_plan
from aiopipe.inspection.formatting import (
    escape_control_characters,
    format_tree,
    get_consumer_prefix,
    truncate_label,
)

_CHARACTER_WIDTH = 7.3
_PADDING = 12
_BOX_HEIGHT = 28
_GAP = 22
_ARROW = "m-4 -5l4 5l4 -5"


def format_plan_tree(plan: Plan) -> str:
    return "\n".join(format_tree([(prefix, node.get_label()) for prefix, node in walk_plan(plan)]))


def _get_display_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def render_plan_svg(plan: Plan) -> str:
    """Return an SVG with sources at the top. It inherits the text color, to suit any theme."""
    labels = {
        prefix: escape_control_characters(node.get_label()) for prefix, node in walk_plan(plan)
    }
    short_labels = {prefix: truncate_label(label) for prefix, label in labels.items()}
    widths = {
        prefix: _get_display_width(text) * _CHARACTER_WIDTH + 2 * _PADDING
        for prefix, text in short_labels.items()
    }
    inputs: dict[str, list[str]] = {prefix: [] for prefix in labels}
    for prefix in list(labels)[1:]:
        inputs[get_consumer_prefix(prefix)].append(prefix)

    tree_widths: dict[str, float] = {}
    for prefix in reversed(labels):
        tree_widths[prefix] = max(
            widths[prefix] + _GAP, sum(tree_widths[source] for source in inputs[prefix])
        )
    root = next(iter(labels))
    levels = max(prefix.count("::") for prefix in labels)
    centers = {root: tree_widths[root] / 2}
    shapes = []
    for prefix, label in labels.items():
        x = centers[prefix]
        top = (levels - prefix.count("::")) * (_BOX_HEIGHT + _GAP) + 1
        left = x - sum(tree_widths[source] for source in inputs[prefix]) / 2
        for source in inputs[prefix]:
            centers[source] = left + tree_widths[source] / 2
            left += tree_widths[source]
            line = f"M{centers[source]:.0f} {top - _GAP}v{_GAP / 2}H{x:.0f}V{top}{_ARROW}"
            shapes.append(f'<path d="{line}"/>')
        shapes.append(
            f"<g><title>{html.escape(label)}</title>"
            f'<rect x="{x - widths[prefix] / 2:.0f}" y="{top}" width="{widths[prefix]:.0f}" '
            f'height="{_BOX_HEIGHT}" rx="6" fill="currentColor" fill-opacity="0.06"/>'
            f'<text x="{x:.0f}" y="{top + 18}" fill="currentColor" stroke="none">'
            f"{html.escape(short_labels[prefix])}</text></g>"
        )
    height = levels * (_BOX_HEIGHT + _GAP) - _GAP + 2
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{tree_widths[root]:.0f}" '
        f'height="{height}" fill="none" stroke="currentColor" font-family="monospace" '
        f'font-size="12" text-anchor="middle">{"".join(shapes)}</svg>'
    )
