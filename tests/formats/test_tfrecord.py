"""`read_tfrecord` and `write_tfrecord`."""

import gzip
import random
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.formats.tfrecord import example as examples
from aiopipe.formats.tfrecord.example_columns import parse_feature_columns
from tests.support.binary_files import (
    encode_field,
    make_example,
    make_tfrecord,
    make_tfrecord_header,
    read_outcomes,
)
from tests.support.helpers import collect_outcomes, save_checkpoint_after, to_lists

RECORDS = [b"one", b"", b"three" * 9]


@pytest.fixture
def save_file(tmp_path):
    def save(content, name="a.tfrecord"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save


def compress_two_members(compress):
    return lambda data: compress(data[:25]) + compress(data[25:])


COMPRESSORS = [
    bytes,
    gzip.compress,
    zlib.compress,
    compress_two_members(gzip.compress),
    compress_two_members(zlib.compress),
]


@pytest.mark.parametrize("compressor", COMPRESSORS)
async def test_compression_is_detected_and_restore_resumes_in_any_block(save_file, compressor):
    records = [random.Random(n).randbytes(n * 7 % 5000) for n in range(500)] + [bytes(1_200_000)]
    dataset = ap.read_tfrecord(save_file(compressor(make_tfrecord(records))))
    assert await dataset.collect() == records
    assert (
        await collect_outcomes(dataset, await save_checkpoint_after(dataset, 450)) == records[450:]
    )


@pytest.mark.parametrize("length", [0x088B1F, 0x9C78])
def test_length_resembling_compression_signature_is_read_as_length(save_file, length):
    assert list(ap.read_tfrecord(save_file(make_tfrecord([bytes(length)])))) == [bytes(length)]


def test_truncation_inside_record_is_fatal(save_file):
    full_content = make_tfrecord(RECORDS)
    ends = [len(make_tfrecord(RECORDS[:count])) for count in range(4)]
    for cut in range(len(full_content)):
        results, error = read_outcomes(ap.read_tfrecord(save_file(full_content[:cut])))
        assert results == RECORDS[: sum(end <= cut for end in ends[1:])]
        assert error is None if cut in ends else type(error) is EOFError


@pytest.mark.parametrize("compressor", [gzip.compress, zlib.compress])
def test_truncated_compressed_file_is_fatal(save_file, compressor):
    full_content = compressor(make_tfrecord(RECORDS))
    for cut in range(1, len(full_content)):
        results, error = read_outcomes(ap.read_tfrecord(save_file(full_content[:cut])))
        assert results == RECORDS[: len(results)] and type(error) is EOFError
    assert results == RECORDS


def test_corrupt_content_is_element_error_and_corrupt_length_is_fatal(save_file):
    content = bytearray(make_tfrecord([b"one", b"two", b"three", b"four"]))
    content[19 + 12] ^= 1
    content[-20] ^= 1
    (one, two, three), error = read_outcomes(ap.read_tfrecord(save_file(content)))
    assert (one, three) == (b"one", b"three")
    assert "checksum" in str(two) and "a.tfrecord, record 2" in two.__notes__[0]
    assert "length at byte 59" in str(error)
    assert "not a TFRecord" in str(
        read_outcomes(ap.read_tfrecord(save_file(b'{"a line": "of JSON"}')))[1]
    )


@pytest.mark.parametrize("compressor", [bytes, gzip.compress, zlib.compress])
def test_oversized_record_is_rejected_without_loading(save_file, compressor):
    path = save_file(compressor(make_tfrecord([b"before", bytes(12 << 20), b"after"])))
    tracemalloc.start()
    (before, rejection, after), error = read_outcomes(ap.read_tfrecord(path, max_record_size=6))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (before, after, error) == (b"before", b"after", None)
    assert "max_record_size=6" in str(rejection) and peak < 6 << 20


@pytest.mark.parametrize("limit", [100, 2**70])
@pytest.mark.parametrize("length", [2**40, 2**63, 2**64 - 1])
def test_overstated_length_with_valid_checksum_is_truncation(save_file, length, limit):
    dataset = ap.read_tfrecord(
        save_file(make_tfrecord_header(length) + b"data"), max_record_size=limit
    )
    assert type(read_outcomes(dataset)[1]) is EOFError


@pytest.mark.parametrize("count", [1, 100], ids=["few", "many"])
def test_examples_are_parsed_to_arrays_and_lists(save_file, count):
    rows = [
        {"n": [n, -1, 2**63 - 1, -(2**63)][: n % 5], "x": [0.5, n / 4], "é": [b"", b"\xff" * 3 * n]}
        for n in range(4, 4 + count)
    ]
    results = list(
        ap.read_tfrecord(
            save_file(make_tfrecord(make_example(**row) for row in rows)), example=True
        )
    )
    assert to_lists(results) == rows
    assert (results[0]["n"].dtype, results[0]["x"].dtype) == (np.int64, np.float32)
    assert results[0]["x"].flags.writeable and results[0]["x"].base is None


@pytest.mark.parametrize("count", [1, 100], ids=["few", "many"])
def test_specs_select_reshape_and_decode_features(save_file, count):
    valid = make_example(label=[7], grid=[1.0, 2.0, 3.0, 4.0], text=["é".encode()], unused=[1])
    specs = {
        "label": ap.Spec(int, ()),
        "grid": ap.Spec(np.float32, (None, 2)),
        "text": ap.Spec(str, ()),
    }
    dataset = ap.read_tfrecord(
        save_file(make_tfrecord([valid] * count)), example=specs
    ).ensure_spec(specs)
    assert to_lists(list(dataset)) == [{"label": 7, "grid": [[1, 2], [3, 4]], "text": "é"}] * count
    for name, invalid in [
        ("label", [1, 2]),
        ("label", [1.0]),
        ("grid", [1.0]),
        ("text", [b"\xff"]),
    ]:
        odd = make_example(
            **{"label": [7], "grid": [1.0, 2.0], "text": [b""], "unused": [1], name: invalid}
        )
        dataset = ap.read_tfrecord(
            save_file(make_tfrecord([valid] * count + [odd, valid])), example=specs
        )
        *_, rejection, last = read_outcomes(dataset)[0]
        assert type(rejection) is ap.SpecError and name in str(rejection) and last["label"] == 7


def test_missing_feature_is_empty_only_for_unknown_size(save_file):
    path = save_file(make_tfrecord([make_example(a=[1])]))
    assert list(ap.read_tfrecord(path, example={"b": ap.Spec(bytes, (None,))})) == [{"b": []}]
    with pytest.raises(ap.SpecError, match="the record has none"):
        list(ap.read_tfrecord(path, example={"b": ap.Spec(bytes, ())}))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (b"\xff", "not a tf.train.Example"),
        (b"\x18\x01", "another message"),
        (make_example(a=[1]) + encode_field(2, encode_field(1, b"")), "SequenceExample"),
    ],
)
def test_other_message_type_is_element_error(save_file, record, message):
    path = save_file(make_tfrecord([record, make_example(a=[b"x"])]))
    (rejection, after), error = read_outcomes(ap.read_tfrecord(path, example=True))
    assert message in str(rejection) and (after, error) == ({"a": [b"x"]}, None)


def mutate_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        index = rng.randrange(len(data) + 1)
        byte = rng.choice([0, 1, 0x0A, 0x12, 0x1A, 0x7F, 0x80, 0xFF, rng.randrange(256)])
        data[index : index + rng.choice([0, 1, 1, 1, 5])] = bytes([byte] * rng.choice([0, 1, 1, 1]))
    return bytes(data)


SAMPLE = make_example(a=[1, -2, 300], b=[1.5], c=[b"xy", b""])


def test_fuzzed_files_raise_only_documented_errors(save_file):
    rng = random.Random(0)
    kinds = set()
    for iteration in range(300):
        if iteration % 2:  # The checksums are valid.
            content = make_tfrecord(mutate_bytes(SAMPLE, rng) for _ in range(5))
        else:
            content = mutate_bytes(rng.choice(COMPRESSORS)(make_tfrecord([SAMPLE] * 3)), rng)
        results, error = read_outcomes(ap.read_tfrecord(save_file(content), example=True))
        kinds |= set(map(type, [*results, error]))
        if iteration % 2:
            assert (len(results), error) == (5, None)
    assert kinds == {dict, ValueError, EOFError, type(None)}


def test_vectorized_parser_matches_protobuf_or_falls_back():
    rng = random.Random(1)
    accepted = 0
    for _ in range(1000):
        records = [SAMPLE] * 32
        records[index := rng.choice([0, 9, 31])] = mutate_bytes(SAMPLE, rng)
        if parse_feature_columns(records):
            accepted += 1
            results = examples.parse_examples(records, None)[:][index]
            assert repr(to_lists(results)) == repr(to_lists(examples.parse_example(records[index])))
    assert accepted > 50


def test_feature_order_may_differ_between_records():
    rng = random.Random(2)
    rows = [{"a": [n], "b": [-n] * (n % 9), "a\0": [n / 2], "cc": [b"x" * n]} for n in range(40)]
    records = [make_example(**dict(rng.sample(list(row.items()), 4))) for row in rows]
    assert (
        parse_feature_columns(records)
        and to_lists(examples.parse_examples(records, None)[:]) == rows
    )


@pytest.mark.parametrize(
    "example", ["yes", {}, {"a": int}, {"a": ap.Spec(float)}, {"a": ap.Spec(int, (None, None))}]
)
def test_invalid_example_argument_is_rejected_at_construction(example):
    with pytest.raises((TypeError, ValueError), match="read_tfrecord: example"):
        ap.read_tfrecord("a", example=example)


async def test_bytes_are_framed_per_specification(tmp_path):
    assert await ap.from_iterable(RECORDS).write_tfrecord(tmp_path / "a") == 3
    assert (tmp_path / "a").read_bytes() == make_tfrecord(RECORDS)


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (True, [1]),
        (np.uint8(200), [200]),
        (np.arange(4).reshape(2, 2), [0, 1, 2, 3]),
        (np.empty(0, int), []),
        ((1, 0.1), [1.0, 0.1]),
        (-np.inf, [-np.inf]),
        (["é", b"\0"], [b"\xc3\xa9", b"\0"]),
        (np.array(["a"]), [b"a"]),
    ],
)
async def test_dict_is_written_as_example(tmp_path, value, stored):
    await ap.from_iterable([{"v": value}]).write_tfrecord(tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == make_tfrecord([make_example(v=stored)])


@pytest.mark.parametrize(
    "value",
    [2**63, [2**24 + 1, 0.5], 1e39, [1, "a"], [[1]], {"a": 1}, 1j, np.datetime64(1, "ns"), Path()],
    ids=repr,
)
async def test_unrepresentable_feature_is_rejected(tmp_path, value):
    with pytest.raises((TypeError, ValueError), match="feature 'v'"):
        await ap.from_iterable([{"v": value}]).write_tfrecord(tmp_path / "a")
    assert list(tmp_path.iterdir()) == []


async def test_text_element_and_zlib_suffix_are_rejected(tmp_path):
    with pytest.raises(TypeError, match="bytes, or dicts"):
        await ap.from_iterable(["text"]).write_tfrecord(tmp_path / "a")
    with pytest.raises(ValueError, match="ZLIB"):
        await ap.from_iterable([b""]).write_tfrecord(tmp_path / "a.zlib")


async def test_feature_keeps_the_kind_of_its_first_value(tmp_path):
    values = [1.5, 2, [], np.empty(0, int)]
    await ap.from_iterable([{"v": value} for value in values]).write_tfrecord(tmp_path / "a")
    arrays = [row["v"] for row in ap.read_tfrecord(tmp_path / "a", example=True)]
    assert to_lists(arrays) == [[1.5], [2.0], [], []]
    assert {array.dtype.name for array in arrays} == {"float32"}


@pytest.mark.parametrize("values", [[1, 1.5], ["a", 1], [0.5, b"a"], [0.5, 2**24 + 1]], ids=repr)
async def test_feature_of_another_kind_raises_also_after_resume(tmp_path, values):
    dataset = ap.from_iterable([{"v": value} for value in values])
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match="feature 'v'"):
            await dataset.write_tfrecord(tmp_path / "a", checkpoint=tmp_path / "job", every=0)
        assert len(list(ap.read_tfrecord(tmp_path / "a"))) == 1


def test_long_numeric_features_are_exact_writable_arrays(save_file):
    row = {"n": [2**63 - 1, -(2**63)] * 100, "x": [0.5, -0.25] * 100}
    (actual,) = ap.read_tfrecord(save_file(make_tfrecord([make_example(**row)])), example=True)
    assert to_lists(actual) == row
    assert (actual["n"].dtype, actual["x"].dtype) == (np.int64, np.float32)
    assert actual["n"].flags.writeable and actual["n"].base is None
