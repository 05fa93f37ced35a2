"""Values that API jobs buffer: records, third-party time zones, errors and response streams."""

import asyncio
import builtins
import dataclasses
import datetime as dt
import enum
import io
import itertools
import math
import sys
import threading
import types
import typing
import zoneinfo

import attrs
import ml_dtypes
import msgspec
import numpy as np
import pydantic
import pydantic.v1
import pytest

import aiopipe as ap
from aiopipe.elements.copying import snapshot
from aiopipe.execution.retry import get_retry_after
from aiopipe.iteration import resumable
from aiopipe.testing import check_cancellation
from tests.checkpoint.test_checkpoints import round_trip_value
from tests.support.helpers import collect_outcomes, save_checkpoint_after

T = typing.TypeVar("T")
INIT_CALLS = []


@ap.register
class Model(pydantic.BaseModel, extra="allow"):
    parts: list
    note: str = ""

    def model_post_init(self, _):
        INIT_CALLS.append("init")


@ap.register
@dataclasses.dataclass(frozen=True, slots=True)
class Data:
    parts: list

    def __post_init__(self):
        INIT_CALLS.append("init")


@ap.register
@attrs.define
class Attrs:
    parts: list


@ap.register
class Struct(msgspec.Struct, frozen=True):
    parts: list


class ValidatedStruct(msgspec.Struct):
    parts: list

    def __post_init__(self):
        INIT_CALLS.append("init")


class UnregisteredModel(pydantic.BaseModel):
    parts: list


RECORDS = [Model, Data, Attrs, Struct, types.SimpleNamespace]


@pytest.mark.parametrize("cls", RECORDS)
def test_record_is_restored_without_validation(cls):
    record = cls(parts=[(1,), cls(parts=[])])
    INIT_CALLS.clear()
    restored = round_trip_value(record)
    assert (type(restored), restored, INIT_CALLS) == (cls, record, [])


def test_pydantic_model_keeps_extras_and_fields_set():
    restored = round_trip_value(Model(parts=[], more=1))
    assert restored.model_dump(exclude_unset=True) == {"parts": [], "more": 1}


def test_register_covers_classes_of_fields():
    role = enum.Enum("Role", "USER")
    mood = enum.Enum("Mood", "GOOD")

    @dataclasses.dataclass
    class Part:
        tone: typing.Literal[mood.GOOD]
        parts: "list[Part]"  # noqa: UP037 (A string annotation is resolved differently.)

    class Message(pydantic.BaseModel):
        author: typing.Annotated[role, "who"] | None
        parts: dict[str, typing.Any]

    class Page(pydantic.BaseModel, typing.Generic[T]):
        items: list[T]

    @attrs.define
    class Reply:
        page: Page[Message]
        first: Part
        unusable: ValidatedStruct | None = None

    part = Part(mood.GOOD, [Part(mood.GOOD, [])])
    reply = Reply(Page[Message](items=[Message(author=role.USER, parts={"a": part})]), part)
    with pytest.raises(ap.CheckpointError, match=r"register\(Reply\) first"):
        round_trip_value(reply)
    ap.register(Reply)
    restored = round_trip_value(reply)
    assert (restored, type(restored.page)) == (reply, Page[Message])


def test_registered_generic_model_covers_its_specializations():
    class Box(pydantic.BaseModel, typing.Generic[T]):
        item: T

    with pytest.raises(ap.CheckpointError, match=r"register\(Box\) first"):
        round_trip_value(Box[int](item=1))
    ap.register(Box)
    assert round_trip_value(Box[int](item=1)) == Box(item=1)


def test_register_keeps_existing_encoding_of_field_class():
    inner = dataclasses.make_dataclass("Inner", ["x"])
    ap.register(inner, lambda _: None, lambda _: "mine")
    outer = ap.register(dataclasses.make_dataclass("Outer", [("inner", inner)]))
    assert round_trip_value(outer(inner(1))).inner == "mine"


@pytest.mark.parametrize("annotation", ["np.missing", "the number of parts"])
def test_register_accepts_unresolvable_annotation(annotation):
    cls = ap.register(dataclasses.make_dataclass("Odd", [("parts", annotation)]))
    assert round_trip_value(cls(1)) == cls(1)


def test_struct_keeps_non_field_attributes():
    @ap.register
    class Open(msgspec.Struct, dict=True):
        parts: list

    record = Open([1])
    record.note = "kept"
    restored = round_trip_value(record)
    assert (restored, restored.note) == (record, "kept")


def test_struct_with_post_init_requires_codec():
    with pytest.raises(TypeError, match="give encode and decode"):
        ap.register(ValidatedStruct)


@pytest.mark.parametrize("cls", [*RECORDS, ValidatedStruct, UnregisteredModel])
@pytest.mark.parametrize("concurrency", [None, 2])
async def test_retry_receives_unmodified_record(cls, concurrency):
    failed = set()

    async def call(row):
        if (part := row.parts.pop()) not in failed:
            failed.add(part)
            raise ConnectionError
        return part

    rows = ap.range(3).map(lambda x: cls(parts=[x]))
    calls = rows.map(call, concurrency=concurrency, retry=ap.Retry(backoff=0))
    assert await collect_outcomes(calls) == [0, 1, 2]


@pytest.mark.parametrize("cls", [*RECORDS, ValidatedStruct, UnregisteredModel])
def test_snapshot_copies_cyclic_records_and_shares_lock(cls):
    lock = threading.Lock()
    parent = cls(parts=[lock])
    parent.parts.append(cls(parts=[parent]))
    copied = snapshot(parent)
    assert copied.parts is not parent.parts
    assert copied.parts[0] is lock
    assert copied.parts[1].parts[0] is copied


@pytest.mark.parametrize("cls", [Attrs, types.SimpleNamespace])
def test_snapshot_copies_deep_shared_records_once(cls):
    first = record = cls(parts=[])
    for _ in range(2000):
        record = cls(parts=[record, record])
    copied = snapshot(record)
    first.parts.append("changed")
    for _ in range(2000):
        copied = copied.parts[0]
    assert copied.parts == []


def test_snapshot_copies_class_encoded_as_record():
    class Chat:
        def __init__(self, parts):
            self.parts = parts

    ap.register(Chat, lambda chat: Attrs(chat.parts), lambda record: Chat(record.parts))
    chat = Chat([1])
    copied = snapshot(chat)
    chat.parts.clear()
    assert copied.parts == [1]


def test_snapshot_runs_no_code_of_record():
    class Options(types.SimpleNamespace):
        def __init__(self, parts):
            super().__init__(parts=parts)

    @attrs.define(slots=False)
    class Proxy:
        parts: dict

        def __getattr__(self, name):
            return self.parts[name]

    @attrs.define
    class PartlyInitialized:
        parts: dict
        answer: str = attrs.field(init=False)

    for cls in (Options, Proxy, PartlyInitialized):
        record = cls({"a": 1})
        copied = snapshot(record)
        record.parts.clear()
        assert (type(copied), copied.parts) == (cls, {"a": 1})


async def test_record_with_finalizer_is_not_copied():
    @attrs.define
    class Upload:
        file: io.StringIO

        def __del__(self):
            self.file.close()

    uploads = ap.range(2).map(lambda _: Upload(io.StringIO("text")))
    uploads = uploads.map(lambda upload: asyncio.sleep(0, upload))
    assert await collect_outcomes(uploads.map(lambda upload: upload.file.read())) == [
        "text",
        "text",
    ]


@pytest.mark.parametrize("cls", RECORDS)
def test_restore_rejects_changed_list_of_records(cls):
    blob = ap.from_iterable([cls(parts=[1])]).iterator().checkpoint()
    assert list(ap.from_iterable([cls(parts=[1])]).iterator(blob)) == [cls(parts=[1])]
    with pytest.raises(ap.CheckpointError, match="content was"):
        ap.from_iterable([cls(parts=[2])]).iterator(blob)


def test_allocated_bytes_counts_deep_shared_records_once():
    record = Attrs(["x" * 1000])
    for _ in range(40):
        record = Attrs([record, record])
    assert ap.allocated_bytes(record) == 1000


@pytest.mark.skipif(sys.version_info < (3, 15), reason="frozendict came with Python 3.15")
async def test_frozendict_is_saved_measured_and_copied():
    async def pop_last_part(row):
        return await asyncio.sleep(0, row["parts"].pop())

    row = builtins.frozendict(parts=["ab"])
    restored = round_trip_value(row)
    assert (type(restored), restored, ap.allocated_bytes(row)) == (type(row), row, 2)
    await check_cancellation(
        lambda: ap.range(3).map(lambda x: type(row)(parts=[x])).map(pop_last_part)
    )


def test_undefined_names_in_annotations_are_accepted():
    def note(error: Undefined, row: Undefined): ...  # noqa: F821

    def rows() -> Undefined:  # noqa: F821
        return [1]

    class Source:
        __iter__ = staticmethod(lambda: iter([1]))

        def state_dict(self) -> Undefined: ...  # noqa: F821

        def load_state_dict(self, state): ...

    role = enum.Enum("Role", "USER")

    @ap.register
    @dataclasses.dataclass
    class Message:
        author: role
        extra: Undefined = None  # noqa: F821

    for source in (rows, Source()):
        assert list(ap.from_iterable(source).ignore_errors(on_error=note)) == [1]
    assert round_trip_value(Message(role.USER)) == Message(role.USER)


class PytzLikeZone(dt.tzinfo):
    """Mimics pytz: each datetime has a fixed-offset tzinfo that carries the IANA zone name."""

    def __init__(self, hours, zone=None):
        self.hours = hours
        if zone:
            self.zone = zone

    def utcoffset(self, time):
        return time and dt.timedelta(hours=self.hours)


def test_third_party_time_zone_preserves_instant_and_offset():
    parsed = pydantic.TypeAdapter(dt.datetime).validate_python("2021-10-31T02:30:00+05:30")
    repeated = parsed.replace(tzinfo=PytzLikeZone(1, "Europe/Paris"))
    misnamed = [parsed.replace(tzinfo=PytzLikeZone(7, name)) for name in ("UTC", "Nowhere")]
    max_time = dt.datetime.max.replace(tzinfo=PytzLikeZone(-5, "America/New_York"))
    for time in (parsed, parsed.timetz(), repeated, *misnamed, max_time):
        assert round_trip_value(time).isoformat() == time.isoformat()
    assert round_trip_value(repeated).tzinfo is zoneinfo.ZoneInfo("Europe/Paris")
    with pytest.raises(ap.CheckpointError, match=r"cannot save.*astimezone"):
        round_trip_value(parsed.replace(tzinfo=PytzLikeZone(1)))


def test_pandas_times_keep_unit_and_zone():
    pd = pytest.importorskip("pandas")
    late = pd.Timestamp("2021-10-31 01:30:00.000000001", tz="UTC").tz_convert("Europe/Paris")
    for value in (late, pd.Timestamp("2020").as_unit("s"), pd.Timedelta(1), pd.NaT, pd.NA):
        restored = round_trip_value(value)
        assert (type(restored), str(restored)) == (type(value), str(value))
        assert getattr(restored, "unit", None) == getattr(value, "unit", None)


def test_third_party_dtype_is_not_saved_as_raw_bytes():
    for cls in (ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4):
        for value in (np.ones(2, cls), cls(1), [np.ones(2, cls)] * 9, [cls(1)] * 9):
            restored = np.array(round_trip_value(value))
            assert (restored.dtype, restored.tolist()) == (cls, np.array(value).tolist())
    masked = round_trip_value(np.ma.array(np.ones(2, ml_dtypes.bfloat16), mask=[0, 1]))
    assert (masked.dtype, masked.mask.tolist()) == (ml_dtypes.bfloat16, [False, True])
    with pytest.raises(ap.CheckpointError, match=r"bfloat16.*astype"):
        round_trip_value(np.ones(2, [("a", ml_dtypes.bfloat16, 3)]))


@dataclasses.dataclass(frozen=True)
class StatusError(Exception):
    status_code: int
    response: object


def test_saved_error_keeps_encodable_attributes():
    error = round_trip_value(round_trip_value(StatusError(400, object())))
    assert error.status_code == 400
    with pytest.raises(AttributeError, match="restored from a checkpoint"):
        _ = error.response


def test_unsupported_error_attributes_do_not_fail_checkpoint():
    error = StatusError(400, None)
    inner = ConnectionError()
    inner.wrappers = [error]
    deep = []
    for _ in range(95):
        deep = [deep]
    vars(error).update(inner=inner, deep=deep, lineage=["table"])
    restored = round_trip_value(round_trip_value(error))
    assert type(restored).__name__ == "StatusError"
    assert vars(restored) == {"status_code": 400, "response": None}


async def test_frozen_error_is_retried_and_reported():
    async def call(x):
        raise StatusError(500, None)

    reported = []
    calls = ap.range(2).map(call, concurrency=2, retry=ap.Retry(backoff=0))
    await collect_outcomes(
        calls.ignore_errors(StatusError, on_error=lambda e, x: reported.append((e.__notes__[0], x)))
    )
    assert reported == [("gave up after 3 attempts", x) for x in range(2)]


@pytest.mark.parametrize(
    "response",
    [
        {"ResponseMetadata": {"HTTPHeaders": {"retry-after": "1.5"}}},
        types.SimpleNamespace(headers={"Retry-After": "2", "Retry-After-Ms": "1500"}),
        types.SimpleNamespace(headers={"Retry-After": "1.5", "Retry-After-Ms": "soon"}),
    ],
)
def test_retry_after_is_read_from_sdk_responses(response):
    assert get_retry_after(StatusError(429, response)) == 1.5


def create_unsavable_dataset(calls):
    async def get(x):
        calls.append(x)
        await asyncio.sleep(100)
        return object()

    return ap.range(50).map(get, concurrency=2).map(lambda _: 1)


@pytest.mark.looptime
async def test_job_reports_unsavable_result_at_start(tmp_path):
    calls = []
    with pytest.raises(ap.CheckpointError, match=r"builtins\.object.*plain values"):
        await create_unsavable_dataset(calls).write_jsonl(
            tmp_path / "out", checkpoint=tmp_path / "ckpt", every=10**9
        )
    assert len(calls) <= 8


@pytest.mark.looptime
async def test_resumable_reports_unsavable_result_at_start(tmp_path, monkeypatch):
    monkeypatch.setattr(resumable, "_TRIAL_SAVE_BUDGET_SECONDS", math.inf)
    async with create_unsavable_dataset([]).resumable(tmp_path / "ckpt", every=10**9) as iterator:
        with pytest.raises(ap.CheckpointError, match=r"builtins\.object"):
            await anext(iterator)


class Stream:
    """Mimics an SDK's streamed response: it has `close`, and `__iter__` returns a generator."""

    def __init__(self, items):
        self.items = iter(items)
        self.closed = False

    def __next__(self):
        return next(self.items)

    def __iter__(self):
        for item in self.items:  # noqa: UP028
            yield item

    def close(self):
        self.closed = True


class Socket:
    def __init__(self, items):
        self.items = iter(items)
        self.closed = False

    async def __aiter__(self):
        for item in self.items:
            yield item

    async def close(self):
        self.closed = True


class AsyncStream(Socket):
    async def __anext__(self):
        return await anext(aiter(self))


each_inner_stream_operator = pytest.mark.parametrize(
    "expand",
    [ap.range(1).flat_map, lambda fn: ap.range(1).interleave(fn, 2, concurrency=2)],
    ids=["flat_map", "interleave"],
)


@each_inner_stream_operator
@pytest.mark.parametrize("cls", [Stream, AsyncStream])
async def test_inner_stream_is_closed_on_early_exit(cls, expand):
    stream = cls(itertools.count())
    assert await collect_outcomes(expand(lambda _: stream).take(2)) == [0, 1]
    assert stream.closed


async def test_live_source_stays_open_and_loses_no_message_on_early_exit():
    socket = Socket("abcd")
    messages = ap.from_iterable(socket, resume="live")
    async with messages.iterator() as iterator:
        assert await anext(iterator) == "a"
    assert (await messages.collect(), socket.closed) == (["b", "c", "d"], False)


@pytest.mark.parametrize("cls", [Stream, AsyncStream, lambda items: aiter(Socket(items))])
async def test_replay_rejects_different_stream_unless_verify_is_false(cls):
    def create_dataset(text, wrap=lambda stream: stream):
        return ap.range(1).flat_map(lambda _: wrap(cls(text)))

    blob = await save_checkpoint_after(create_dataset("abcde"), 3)
    blob = create_dataset("abcde").iterator(blob).checkpoint()
    assert await collect_outcomes(create_dataset("abcde"), blob) == ["d", "e"]
    async with create_dataset("aXcYZ").iterator(blob) as iterator:
        with pytest.raises(ap.CheckpointError, match="first 3 elements differ from those"):
            await anext(iterator)
    unverified = create_dataset(
        "aXcYZ", lambda stream: ap.from_iterable(stream, resume="replay", verify=False)
    )
    assert await collect_outcomes(unverified, blob) == ["Y", "Z"]


@each_inner_stream_operator
async def test_replay_rejects_long_stream_with_different_first_element(expand):
    def create_dataset(first):
        return expand(lambda _: AsyncStream([first, *range(99)]))

    blob = await save_checkpoint_after(create_dataset("a"), 3)
    assert await collect_outcomes(create_dataset("a"), blob) == list(range(2, 99))
    with pytest.raises(ap.CheckpointError, match="elements differ from those"):
        async with create_dataset("b").iterator(blob) as iterator:
            _ = [element async for element in iterator]


async def test_replay_accepts_stream_that_mutates_one_list():
    async def histories(_):
        history = []
        for index in range(6):
            history.append(index)
            yield history

    lengths = ap.range(1).flat_map(histories).map(len)
    assert await collect_outcomes(lengths, await save_checkpoint_after(lengths, 3)) == [4, 5, 6]


@each_inner_stream_operator
async def test_inner_stream_yields_elements_that_cannot_be_sampled(expand):
    elements = [memoryview(np.ones((2, 2))), range(10**30), 1]
    assert await collect_outcomes(expand(lambda _: AsyncStream(elements))) == elements


@each_inner_stream_operator
@pytest.mark.parametrize("equal_count", [0, 15, 30])
async def test_replay_rejects_rows_that_diverge_later(expand, equal_count):
    def rows(word):
        return expand(
            lambda _: AsyncStream([{"text": word * (n >= equal_count)} for n in range(99)])
        )

    blob = await save_checkpoint_after(rows("a"), 40)
    assert await collect_outcomes(rows("a"), blob) == [{"text": "a"}] * 59
    with pytest.raises(ap.CheckpointError, match="elements differ from those"):
        async with rows("b").iterator(blob) as iterator:
            _ = [element async for element in iterator]


async def test_model_or_async_page_is_not_iterated_as_fields():
    class AsyncPage(Model):
        async def __aiter__(self):
            yield "item"

    model = Model(parts=[])
    page = AsyncPage(parts=[])
    assert await ap.from_iterable(page).collect() == ["item"]
    for dataset in (
        ap.range(1).flat_map(lambda _: model),
        ap.from_iterable(lambda: model),
        ap.from_iterable(pydantic.v1.create_model("Model")),
        ap.unfold(None, lambda _: (None, model)),
        ap.unfold(None, lambda _: (None, page)),
    ):
        with pytest.raises(TypeError, match=r"Model|AsyncPage"):
            await dataset.collect()


async def test_state_detection_leaves_awaitable_source_usable():
    class Query:
        def __await__(self):
            return asyncio.sleep(0, iter([1, 2])).__await__()

    async with ap.from_iterable(Query).iterator() as iterator:
        with pytest.raises(ap.ExternalStateError):
            iterator.checkpoint()
        assert [row async for row in iterator] == [1, 2]
