"""The tests of `write_sql` that run on every database. A subclass has the fixture `url`."""

import asyncio
import contextlib
import datetime
import decimal
import uuid

import numpy as np
import pytest
import sqlalchemy as sa

import aiopipe as ap


def execute_sql(url, statement):
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    with engine.begin() as connection:
        result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def read_table(url, name="results"):
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        table = sa.Table(name, sa.MetaData(), autoload_with=connection)
        return [dict(row) for row in connection.execute(table.select()).mappings()]


def write_rows(url, rows, table="results", job_name="job", **options):
    return ap.from_iterable(rows).write_sql(url, table, job_name=job_name, **options)


def reject_call(element):
    pytest.fail("the pipeline ran")


async def take_over_job(write):
    """Run `write`, which is itself fenced off if the other run commits while it starts."""
    for _ in range(3):
        with contextlib.suppress(ap.CheckpointError):
            return await write()
    return await write()


class SqlCases:
    async def test_values_are_stored_exactly(self, url):
        row = {
            "flag": True,
            "count": 2**62,
            "score": 0.1,
            "text": "é'\"%s",
            "data": b"\0",
            "day": datetime.date(2020, 1, 2),
            "time": datetime.datetime(2020, 1, 2, 3, 4, 5, 6),
            "price": decimal.Decimal("1.25"),
            "tags": {"a": [1, None]},
        }
        rows = [dict.fromkeys(row), {**row, "score": 1, "count": np.int8(3)}, row]
        assert await write_rows(url, rows, every=60) == 3
        assert await write_rows(url, rows, job_name="existing table") == 3
        assert read_table(url) == rows * 2

    async def test_uuid_column_accepts_a_second_job(self, url):
        for job_name in "ab":
            await write_rows(url, [{"id": uuid.UUID(int=1)}], job_name=job_name)
        assert [uuid.UUID(str(row["id"])).int for row in read_table(url)] == [1, 1]

    async def test_names_stay_text(self, url):
        table = 'x"; DROP TABLE aiopipe_checkpoints; -- %s'
        rows = [{'a") --': n, "%(b)s ?": n, ":c": n, "a b": n, "a_b": -n} for n in range(1003)]
        assert await write_rows(url, rows, table, job_name="'; --") == 1003
        assert read_table(url, table) == rows

    async def test_job_resumes(self, url):
        with pytest.raises(ZeroDivisionError):
            ds = ap.range(9).map(lambda n: {"n": n + 0 // (n - 5)})
            await ds.write_sql(url, "results", job_name="job", every=0)
        assert len(read_table(url)) == 5
        ds = ap.range(9).map(lambda n: {"n": n})
        for _ in range(2):
            assert await ds.write_sql(url, "results", job_name="job") == 9
        assert read_table(url) == list(ds)
        execute_sql(url, "DROP TABLE results")
        with pytest.raises(ap.CheckpointError, match="do not exist"):
            await ds.write_sql(url, "results", job_name="job")

    async def test_second_run_fences_off_the_first(self, url):
        is_paused = asyncio.Event()
        may_continue = asyncio.Event()

        async def create_row(n):
            if n == 2 and not is_paused.is_set():
                is_paused.set()
                await may_continue.wait()
            return {"n": n}

        ds = ap.range(5).map(create_row)
        first = asyncio.create_task(ds.write_sql(url, "results", job_name="job", every=0))
        await is_paused.wait()
        assert await take_over_job(lambda: ds.write_sql(url, "results", job_name="job")) == 5
        may_continue.set()
        with pytest.raises(ap.CheckpointError, match="taken over"):
            await first
        assert read_table(url) == [{"n": n} for n in range(5)]

    @pytest.mark.parametrize(
        ("columns", "message"),
        [
            ({"n": int, "other": str}, r"lacks the columns \['other'\]"),
            ({"label": str}, r"requires the columns \['n'\]"),
            ({"n": float}, "must have type"),
        ],
    )
    async def test_other_columns_are_rejected_before_any_call(self, url, columns, message):
        execute_sql(url, "CREATE TABLE results (n INTEGER NOT NULL, label TEXT)")
        ds = ap.range(1).map(reject_call)
        with pytest.raises(ValueError, match=message):
            await ds.write_sql(url, "results", job_name="job", columns=columns)

    async def test_element_spec_is_checked_before_any_call(self, url):
        execute_sql(url, "CREATE TABLE results (n INTEGER)")
        ds = ap.range(1).map(reject_call).ensure_spec({"other": ap.Spec(int, ())})
        with pytest.raises(ValueError, match="lacks the columns"):
            await ds.write_sql(url, "results", job_name="job")

    async def test_value_that_would_fail_the_transaction_is_a_dead_letter(self, url, tmp_path):
        execute_sql(url, "CREATE TABLE results (n INTEGER, label VARCHAR(3))")
        values = [(1, "a"), (2**63, "b"), (3, "\ud800"), (2**31, "d"), (5, "\0"), (6, "long")]
        rows = [{"n": n, "label": label} for n, label in values]
        stored_rows = [rows[0], *rows[3:]] if url.startswith("sqlite") else rows[:1]
        path = tmp_path / "failed.jsonl"
        await write_rows(url, rows, errors=ap.DeadLetter(path))
        assert read_table(url) == stored_rows
        assert len(list(ap.read_jsonl(path))) == len(rows) - len(stored_rows)

    async def test_row_that_does_not_fit_is_a_dead_letter(self, url, tmp_path):
        execute_sql(url, "CREATE TABLE results (n INTEGER, label TEXT DEFAULT 'none')")
        rows = [{"n": 1}, {"n": 1.5}, {"label": 1}, {"label": "a", "n": 2}]
        path = tmp_path / "failed.jsonl"
        assert await write_rows(url, rows, errors=ap.DeadLetter(path)) == 2
        assert read_table(url) == [{"n": 1, "label": "none"}, rows[3]]
        assert [letter["input"] for letter in ap.read_jsonl(path)] == rows[1:3]
