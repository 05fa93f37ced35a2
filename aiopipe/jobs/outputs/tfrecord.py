"""The output of `write_tfrecord`."""

from collections.abc import Mapping
from typing import Any

from aiopipe.errors import CheckpointError
from aiopipe.formats.tfrecord.example import encode_example
from aiopipe.formats.tfrecord.framing import frame_record, get_crc32c_function
from aiopipe.jobs.outputs.file import FileOutput


class TfrecordOutput(FileOutput):
    format_suffix = ".tfrecord"

    def __init__(self, path: Any, compression: Any = "infer") -> None:
        super().__init__("write_tfrecord", path, compression)
        if self.path.suffix.lower() in (".zlib", ".zz"):
            raise ValueError(
                f"write_tfrecord: path must not have a ZLIB suffix, got {self.path.name!r}: "
                "TensorFlow "
                "would silently stop reading after the first commit; end the name in .gz for GZIP"
            )
        self._feature_kinds: dict[str, str] = {}
        get_crc32c_function()

    @property
    def inferred_schema(self) -> dict[str, str] | None:
        """The kind of each feature. Copying it here keeps `encode` linear in distinct names."""
        return dict(self._feature_kinds) or None

    @inferred_schema.setter
    def inferred_schema(self, feature_kinds: dict[str, str] | None) -> None:
        if not isinstance(feature_kinds, dict | None):
            raise CheckpointError(
                "cannot restore the output: its schema must be a dict of feature kinds, "
                f"got {feature_kinds!r:.100}"
            )
        self._feature_kinds = dict(feature_kinds or {})

    def encode(self, element: Any) -> tuple[bytes, int]:
        content = (
            element if type(element) is bytes else _encode_element(element, self._feature_kinds)
        )
        record = frame_record(content)
        return record, len(record)


def _encode_element(element: Any, feature_kinds: dict[str, str]) -> bytes:
    if isinstance(element, bytes | bytearray | memoryview):
        return bytes(element)
    if isinstance(element, Mapping):
        return encode_example(element, feature_kinds)
    raise TypeError(
        f"write_tfrecord writes bytes, or dicts as tf.train.Example, got {element!r:.100}"
    )
