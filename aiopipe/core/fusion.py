"""Loop fusion: adjacent element-wise steps run in one loop, which saves a generator per step.

A step is a generator method of this shape. It is ordinary code, and runs unchanged on its own:

    @fusible_step
    def _double_elements(self, elements):
        ...  # Setup.
        for element in elements:
            if element is PENDING:
                yield PENDING
                continue
            ...  # It may `continue`, `break`, raise, and wait with `yield from`.
            yield 2 * element

If a step receives another step's output, their source code is fused: all the setup, then one loop
in which each final `yield` has become an assignment of the next step's element. Any wrapper between
two steps, such as that of metrics or of a held argument, prevents fusion. That affects only speed.
A fused loop reads the chunks of a `flatten_chunks` stream itself, with one `PENDING` test for each.
"""

import ast
import functools
import inspect
import itertools
import linecache
import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from aiopipe.core.driver import PENDING

type Step[S] = Callable[[S, Iterable[Any]], Iterator[Any]]

_MAX_CHAIN_LENGTH = 8  # Longer chains gain little, and each distinct chain is compiled.
_sources: dict[Step[Any], list[str]] = {}
"""The lines of each step's file, from the step's first line. A frozen application has none."""

_CHUNK_LOOP_SOURCE = """
for chunk in {elements}.chunks:
    if chunk is PENDING:
        yield PENDING
        continue
    for element in chunk:
        pass
    else:
        continue
    break
"""


class _ChunkStream(itertools.chain[Any]):
    __slots__ = ("chunks",)
    chunks: Iterator[Iterable[Any]]

    @property
    def gi_running(self) -> bool:
        """As for a generator, so that `checkpoint` can detect a call in the middle of a step."""
        return getattr(self.chunks, "gi_running", False)


def flatten_chunks(chunks: Iterator[Iterable[Any]]) -> Iterator[Any]:
    """Iterate over the elements of `chunks`. Each chunk is `PENDING`, or does not contain it."""
    stream: Any = _ChunkStream.from_iterable(chunks)
    stream.chunks = chunks
    return stream  # type: ignore[no-any-return]


def iter_chunks(elements: Iterator[Any]) -> Iterator[Any]:
    """Invert `flatten_chunks` for an unstarted stream. Another stream has one element per chunk."""
    if type(elements) is _ChunkStream:
        return elements.chunks
    return (PENDING if element is PENDING else (element,) for element in elements)


def fusible_step[S](method: Step[S], *, is_final: bool = False) -> Step[S]:
    """Mark a method that has the shape in the module docstring."""
    # Read now, since an upgrade may replace the file under a running program.
    lines = linecache.getlines(method.__code__.co_filename, method.__globals__)
    _sources[method] = lines[method.__code__.co_firstlineno - 1 :]

    def extend_chain(owner: S, elements: Iterable[Any]) -> Iterator[Any]:
        if type(elements) is _Chain and elements.is_extensible:
            return _Chain((*elements.steps, method), (*elements.arguments, owner), is_final)
        return _Chain((method,), (elements, owner), is_final)

    return extend_chain


def final_fusible_step[S](method: Step[S]) -> Step[S]:
    """Mark a step that ends a chain. It may yield anywhere, return, and continue after its loop."""
    return fusible_step(method, is_final=True)


class _Chain:
    """Steps that have not started. Use `iter` on it before calling `next` many times."""

    __slots__ = ("_generator", "arguments", "is_extensible", "steps")

    def __init__(
        self, steps: tuple[Step[Any], ...], arguments: tuple[Any, ...], is_final: bool
    ) -> None:
        self.steps = steps
        self.arguments = arguments
        """The first step's elements, then each step's owner."""
        self.is_extensible = not is_final and len(steps) < _MAX_CHAIN_LENGTH
        self._generator: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        if self._generator is None:
            is_chunked = type(self.arguments[0]) is _ChunkStream
            self._generator = _fuse_steps(self.steps, is_chunked)(*self.arguments)
            self.is_extensible = False
        return self._generator

    def __next__(self) -> Any:
        return next(iter(self))


@functools.cache
def _fuse_steps(steps: tuple[Step[Any], ...], is_chunked: bool) -> Callable[..., Iterator[Any]]:
    if len(steps) == 1:
        method = steps[0]
        return lambda elements, owner: method(owner, elements)
    if all(_sources[method] for method in steps):
        return _compile_steps(steps, is_chunked)

    def run_unfused(elements: Any, *owners: Any) -> Any:
        for method, owner in zip(steps, owners, strict=True):
            elements = method(owner, elements)
        return elements

    return run_unfused


def _compile_steps(steps: tuple[Step[Any], ...], is_chunked: bool) -> Callable[..., Iterator[Any]]:
    namespace: dict[str, Any] = {"PENDING": PENDING}
    owners = []
    prologue = []
    loops = []
    epilogue = []
    for index, method in enumerate(steps):
        body = _parse_with_suffix(method, f"_{index}", namespace)
        loop_index = max(
            loop_index
            for loop_index, statement in enumerate(body)
            if isinstance(statement, ast.For)
        )
        owners.append(f"{method.__code__.co_varnames[0]}_{index}")
        prologue += body[:loop_index]
        loops.append(body[loop_index])
        epilogue = body[loop_index + 1 :]
    loop, *later_loops = loops
    for later_loop in later_loops:
        _append_loop(loop, later_loop)
    # Local variables load faster than built-in names.
    parameters = ", ".join([loop.iter.id, *owners, "type=type", "len=len"])
    if is_chunked:
        loop = _nest_in_chunk_loop(loop)
    code = ast.unparse(ast.Module([*prologue, loop, *epilogue], []))
    source = f"def steps({parameters}):\n{textwrap.indent(code, '    ')}\n"
    names = ", ".join(method.__qualname__ for method in steps)
    file_name = f"<aiopipe: {names}{', in chunks' if is_chunked else ''}>"
    linecache.cache[file_name] = (
        len(source),
        None,
        source.splitlines(True),
        file_name,
    )  # For tracebacks.
    exec(compile(source, file_name, "exec"), namespace)
    return namespace["steps"]  # type: ignore[no-any-return]


def _append_loop(loop: Any, later_loop: Any) -> None:
    """Replace the final `yield` of `loop` with the body of `later_loop`."""
    output = loop.body.pop().value.value
    statements = later_loop.body[1:]
    references = [
        node
        for statement in statements
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and node.id == later_loop.target.id
    ]
    if isinstance(output, ast.Name) and all(isinstance(node.ctx, ast.Load) for node in references):
        for node in references:
            node.id = output.id
    else:
        loop.body.append(ast.Assign([later_loop.target], output, lineno=0))
    loop.body += statements


def _nest_in_chunk_loop(loop: Any) -> Any:
    """Return a loop over chunks that runs the body of `loop`, without its test for `PENDING`."""
    chunk_loop: Any = ast.parse(_CHUNK_LOOP_SOURCE.format(elements=loop.iter.id)).body[0]
    element_loop = chunk_loop.body[1]
    element_loop.target = loop.target
    element_loop.body = loop.body[1:]
    return chunk_loop


def _parse_with_suffix(method: Step[Any], suffix: str, namespace: dict[str, Any]) -> list[Any]:
    """Return the method's statements with `suffix` on each name. Add its globals to `namespace`."""
    function: Any = ast.parse(textwrap.dedent("".join(inspect.getblock(_sources[method])))).body[0]
    for node in ast.walk(function):
        if isinstance(node, ast.ExceptHandler) and node.name:
            node.name += suffix
        elif isinstance(node, ast.Name) and node.id in method.__code__.co_varnames:
            node.id += suffix
        elif isinstance(node, ast.Name) and node.id in method.__globals__:
            namespace[node.id + suffix] = method.__globals__[node.id]
            node.id += suffix
    return function.body  # type: ignore[no-any-return]
