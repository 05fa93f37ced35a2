"""The errors that `glob.glob` suppresses, although each may hide matching files."""

import glob
import os
from collections.abc import Iterator
from pathlib import PurePath


def find_glob_errors(root: str, pattern: str) -> Iterator[tuple[str, OSError]]:
    """Yield each directory that a search for `pattern` in `root` cannot read, with its error."""
    components = PurePath(pattern).parts
    for index, component in enumerate(components):
        parents = components[: index + 1] if component == "**" else components[:index]
        if index and components[index - 1] == "**":
            continue  # These directories were checked for the previous component.
        directories = [""] if index == 0 else []
        if parents:
            parent_pattern = os.path.join(*parents, "")
            directories += glob.glob(parent_pattern, root_dir=root or None, recursive=True)
        for directory in directories:
            path = os.path.join(root or os.curdir, directory)
            try:
                if glob.has_magic(component):
                    os.scandir(path).close()
                else:
                    os.lstat(os.path.join(path, component))
            except FileNotFoundError, NotADirectoryError:
                pass
            except OSError as error:
                yield path, error
