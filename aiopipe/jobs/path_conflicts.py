"""Validation that a job neither truncates its own input nor reads its own output."""

import itertools
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from aiopipe.core.plan import Plan, iter_plans
from aiopipe.files.braces import expand_braces
from aiopipe.files.discovery import FilePlan
from aiopipe.files.urls import is_remote, redact_url, to_local_path
from aiopipe.jobs.output import Output
from aiopipe.operators.cache.call_cache import CallCache


def check_path_conflicts(plan: Plan, outputs: Sequence[Output], *, is_temporary: bool) -> None:
    """Raise if two paths of a job are equal, or if its pipeline reads one. It blocks."""
    names = dict.fromkeys(_iter_call_cache_paths(plan), "the path of a CallCache")
    for output in outputs:
        paths = {"path": output.path}
        checkpoint = output.checkpoint_file.path if output.checkpoint_file else None
        if checkpoint:
            paths["checkpoint"] = checkpoint
        for name, path in paths.items():
            if other_name := names.get(path.resolve()):
                raise ValueError(
                    f"{output.method}: {name} and {other_name} must differ, "
                    f"but both resolve to {path.resolve()}"
                )
            names[path.resolve()] = name if len(outputs) == 1 else f"the {name} of {output.method}"
        _check_readers(plan, output, checkpoint, is_temporary)
    for output, other in itertools.permutations(outputs, 2):
        if other.path.resolve().is_relative_to(output.path.resolve()):
            relative_path = other.path.resolve().relative_to(output.path.resolve())
            if not any(part.startswith((".", "_")) for part in relative_path.parts):
                raise ValueError(
                    f"{other.method}: path must be outside {output}, whose readers would read it "
                    f"too, or have a name that starts with '_', got {other}"
                )


def _iter_call_cache_paths(plan: Plan) -> Iterator[Path]:
    for operator in iter_plans(plan):
        for value in operator.get_arguments().values():
            if isinstance(value, CallCache):
                yield value.path


def _check_readers(plan: Plan, output: Output, checkpoint: Path | None, is_temporary: bool) -> None:
    """Raise if a reader names what a job writes, or will once that exists.

    Without a checkpoint the output is replaced only at the end. Then a reader may name just that
    output, but must not find an earlier one among its files: each run would add those rows again.
    """
    written = [*output.get_sample_paths(), *filter(None, [checkpoint])]
    targets = [path.resolve() for path in written if not is_temporary or path.exists()]
    output_path = output.path.resolve()
    for reader, index in _iter_patterns(plan):
        pattern = reader.get_pattern(index)
        if is_remote(pattern) and not output.url:
            continue
        source = Path(os.path.realpath(to_local_path(redact_url(pattern))))
        is_inside_output = source.is_relative_to(output_path)
        matches_output = any(
            _match_glob(source.parts, target.parts) and reader.includes_file(index, str(target))
            for target in targets
        )
        if (
            (is_inside_output or matches_output)
            if not is_temporary
            else (matches_output and not is_inside_output)
        ):
            raise ValueError(
                f"{output.method}: this job writes its output or checkpoint, which "
                f"{reader.get_label()} reads; write to another directory, or narrow the pattern"
            )


def _iter_patterns(plan: Plan) -> Iterator[tuple[FilePlan, int]]:
    for reader in iter_plans(plan):
        if isinstance(reader, FilePlan):
            for index in range(len(reader.paths)):
                yield reader, index
                if not is_remote(reader.get_pattern(index)):
                    path = FilePlan.get_pattern(reader, index)
                    if (members := expand_braces(path)) != [path]:
                        member_plan = reader.replace_paths(members)
                        yield from zip(itertools.repeat(member_plan), range(len(members)))


def _match_glob(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """Return whether `glob` would find a path. Unlike `glob`, the path need not exist."""
    if not pattern or not parts:
        return not pattern and not parts
    component = pattern[0]
    name = parts[0]
    is_visible = component.startswith(".") or not name.startswith(".")
    if component == "**":
        return _match_glob(pattern[1:], parts) or (
            is_visible and (len(pattern) == len(parts) == 1 or _match_glob(pattern, parts[1:]))
        )
    is_match = component == name or (is_visible and fnmatch(name, component))
    return is_match and _match_glob(pattern[1:], parts[1:])
