"""The output of `write_jsonl`."""

from typing import Any

from aiopipe.formats.jsonl.column_encoder import encode_json_lines
from aiopipe.formats.jsonl.encoder import encode_json
from aiopipe.jobs.output import EncodedRows
from aiopipe.jobs.outputs.file import FileOutput, make_block_records

# JSON allows these in a string, but readers that use `str.splitlines` end a line at them.
_LINE_BREAKS = [
    (character.encode(), b"\\u%04x" % ord(character)) for character in "\x85\u2028\u2029"
]


class JsonlOutput(FileOutput):
    format_suffix = ".jsonl"
    max_block_rows = 1024

    def __init__(self, path: Any, compression: Any = "infer", method: str = "write_jsonl") -> None:
        import msgspec.json

        super().__init__(method, path, compression)
        self._encode = msgspec.json.Encoder().encode
        self._decode = msgspec.json.Decoder().decode

    def encode(self, element: Any) -> tuple[bytes, int]:
        # msgspec silently changes some values, which decoding its output detects. Both steps
        # together are still several times faster than `json`.
        try:
            line = self._encode(element)
            is_exact = self._decode(line) == element
        except Exception:
            is_exact = False
        if not is_exact:
            line = encode_json(element).encode(errors="backslashreplace")  # For lone surrogates.
        if not line.isascii():
            line = _escape_line_breaks(line)
        return line + b"\n", len(line) + 1

    def encode_columns(self, columns: dict[str, Any], row_count: int) -> EncodedRows | None:
        data = encode_json_lines(columns, self._encode)
        if data is None:
            return None
        return make_block_records(data if data.isascii() else _escape_line_breaks(data), row_count)


def _escape_line_breaks(data: bytes) -> bytes:
    for raw, escaped in _LINE_BREAKS:
        data = data.replace(raw, escaped)
    return data
