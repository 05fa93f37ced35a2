"""The `list_files` source, and its buffer-free shuffle."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from aiopipe.core.blocking_reader import Feed
from aiopipe.core.change_rules import ChangeRules
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Properties, Randomness
from aiopipe.core.randomness import check_seed, derive_stream_key, generate_words
from aiopipe.core.restore_context import get_upstream_plan
from aiopipe.core.runtime import Runtime
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument, boolean, dataset, optional
from aiopipe.elements.registry import register
from aiopipe.elements.spec import Spec
from aiopipe.files.appends import LISTING_RULES
from aiopipe.files.braces import expand_braces
from aiopipe.files.discovery import FileMatch, FilePlan, resolve_match_path
from aiopipe.files.integrity.consumed_files import FileListing
from aiopipe.files.integrity.fingerprint import InputFiles
from aiopipe.files.reader import FileStage
from aiopipe.files.urls import redact_url
from aiopipe.operators.select.shuffle import Shufflable


class ListedPath(str):
    """A path that is saved relative to the pattern of its `list_files`.

    It therefore remains valid if the directory is moved, and the secrets of a URL are not saved.
    """

    origin: list[Any]
    """The stage's prefix, the pattern's index, the path relative to the pattern's literal
    directory, and for a pattern with braces, the member's index.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _restore_path(parts: list[Any]) -> ListedPath:
    text, prefix, pattern_index, part, *member = parts
    if isinstance(plan := get_upstream_plan(prefix), ListFiles):
        path = plan.get_pattern(pattern_index)
        text = resolve_match_path(expand_braces(path)[member[0]] if member else path, part)
    listed_path = ListedPath(text)
    listed_path.origin = parts[1:]
    return listed_path


register(
    ListedPath,
    lambda path: [redact_url(str(path)), *path.origin],
    _restore_path,
    name="listed path",
)


class ListFiles(FilePlan, Shufflable):
    name = graph_name = "ListFiles"
    change_rules = LISTING_RULES

    def element_spec(self) -> Spec:
        return Spec(str, ())

    def get_fingerprint(self) -> dict[str, Any]:
        return {"number of paths": len(self.paths)}

    def register_files(
        self, runtime: Runtime, matches: list[FileMatch], input_files: InputFiles
    ) -> None:
        """Have the readers of these files record their checksums in `input_files`.

        The readers that `interleave` opens are dropped from checkpoints once they end.
        """
        locations = (match.file.get_location() for match in matches)
        runtime.file_listings[self] = FileListing(locations, input_files.consumed)

    def create_shuffle(self, seed: int | None, reshuffle: bool | None) -> Plan:
        """Return the plan of `shuffle()`. The generic one needs the length in advance."""
        return ShuffleFiles(self, seed, reshuffle)

    def stage(self) -> type[Stage]:
        return ListFilesStage


class ListFilesStage(FileStage):
    position: int = saved(0, key="position")

    def start(self) -> None:
        super().start()
        file_count = self.input_files.manifest.file_count if self.input_files else 0
        is_valid = self.position <= file_count
        self.check_restored_state(is_valid, "position", "at most the file count", self.position)
        self.order: Sequence[int] = ()
        self.feed = Feed(self, self._list_files())

    def verify(self) -> None:
        if self.input_files:  # Restored inner readers may read before this stage is polled.
            self.plan.register_files(self.context.runtime, self.get_matches(), self.input_files)

    def _list_files(self) -> Generator[tuple[InputFiles, Sequence[int]]]:
        files = [match.file for match in self.get_matches()]
        order: Sequence[int] = range(len(files))
        if self.config.shuffle_key is not None:
            words = generate_words(self.config.shuffle_key, np.arange(len(files)))
            order = np.argsort(words, kind="stable").tolist()
        input_files = self.input_files or InputFiles.create(files)
        self.plan.register_files(self.context.runtime, self.get_matches(), input_files)
        yield input_files, order

    def poll(self) -> Iterator[Any]:
        self.raise_if_failed()
        if not self.order:
            try:
                listing = yield from self.feed.next()
            except Exception as error:
                raise self.set_fatal_error(self.blame(error, "the search for files"))
            assert listing
            input_files, self.order = listing
            self.set_input_files(input_files)
        matches = self.get_matches()
        while self.position < len(self.order):
            slice_length = yield from self.next_slice()
            for index in self.order[self.position : self.position + slice_length]:
                file, pattern_index, part, member = matches[index]
                self.position += 1
                path = ListedPath(file.get_location() if file.is_remote else file.display_path)
                path.origin = [self.prefix, pattern_index, part]
                if member:
                    path.origin.append(member[0])
                yield path

    def describe_position(self) -> str | None:
        if self.order and self.position:
            return str(self.get_matches()[self.order[self.position - 1]].file)
        return None


class ShuffleFiles(Plan):
    name = graph_name = "ShuffleFiles"
    method = "shuffle"
    change_rules = ChangeRules(requires_fixed_length=True)

    input: Plan = argument(dataset)
    seed: int | None = argument(check_seed, default=None)
    reshuffle: bool | None = argument(optional(boolean), default=None)

    def element_spec(self) -> Any:
        return self.input.element_spec()

    def get_fingerprint(self) -> dict[str, Any]:
        return {**super().get_fingerprint(), "reshuffle": self.reshuffle is not False}

    def get_properties(self) -> Properties:
        return Properties(randomness=Randomness.create_for_shuffle(self.seed, self.reshuffle))

    def stage(self) -> type[Stage]:
        return ShuffleFilesStage


class ShuffleFilesStage(Stage):
    plan: ShuffleFiles

    def open_inputs(self) -> None:
        self.open(self.plan.input, shuffle_key=derive_stream_key(self.plan, self.config))

    def poll(self) -> Iterator[Any]:
        return self.input.poll()
