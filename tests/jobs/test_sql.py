"""Tests of `write_sql` on SQLite."""

import traceback

import pytest

import aiopipe as ap
from tests.support.sql_cases import SqlCases, execute_sql, reject_call, write_rows


class TestSqlite(SqlCases):
    @pytest.fixture
    def url(self, tmp_path):
        return f"sqlite:///{tmp_path}/results.db"

    async def test_read_only_database_is_rejected_before_any_call(self, url):
        execute_sql(url, "CREATE TABLE results (n INTEGER)")
        read_only_url = url.replace(":///", ":///file:") + "?mode=ro&uri=true"
        with pytest.raises(PermissionError, match="readonly"):
            await ap.range(1).map(reject_call).write_sql(read_only_url, "results", job_name="job")


@pytest.mark.parametrize(
    "template",
    ["postgresql:/user:{}", "postgresql://user:{}", "postgresql://user:a@{}@127.0.0.1/db"],
)
async def test_malformed_url_is_not_shown(template):
    url = template.format("hunter2")
    with pytest.raises(ValueError, match="database URL") as error:
        await write_rows(url, [])
    assert "hunter2" not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize("columns", ["other INTEGER", "n INTEGER, other INTEGER NOT NULL"])
async def test_table_with_other_columns_does_not_fill_the_dead_letters(tmp_path, columns):
    url = f"sqlite:///{tmp_path}/results.db"
    execute_sql(url, f"CREATE TABLE results ({columns})")
    errors = ap.DeadLetter(tmp_path / "failed.jsonl")
    with pytest.raises(ValueError, match="the table 'results'"):
        await write_rows(url, [{"n": 1}, {"n": 2}], errors=errors)
    execute_sql(url, "DROP TABLE results")
    assert await write_rows(url, [{"n": 1}, {"n": 2}], errors=errors) == 2
    assert list(ap.read_jsonl(tmp_path / "failed.jsonl")) == []
