"""`write_sql` compared with a hand-written executemany, in transactions of the same size.

    python benchmarks/bench_sql.py [sqlite] [postgresql]

The `postgresql` case needs a scratch database in AIOPIPE_BENCHMARK_POSTGRES, such as
postgresql://user@127.0.0.1/scratch. It drops the tables `results` and `aiopipe_checkpoints`.
"""

import asyncio
import contextlib
import itertools
import os
import sqlite3
import tempfile

import sqlalchemy as sa
from harness import compare, select_cases

import aiopipe as ap

TEXT = "A train leaves at noon, and a second one follows it an hour later. " * 2
CREATE_TABLE = "CREATE TABLE results (id BIGINT, question TEXT, answer TEXT, score FLOAT)"


def make_row(n):
    return {"id": n, "question": TEXT, "answer": "four", "score": n / 8}


def compare_inserts(title, url, connect, placeholder, row_count):
    engine = sa.create_engine(url)
    commits = []

    def reset_tables():
        with engine.begin() as connection:
            connection.exec_driver_sql("DROP TABLE IF EXISTS results")
            connection.exec_driver_sql("DROP TABLE IF EXISTS aiopipe_checkpoints")
            connection.exec_driver_sql(CREATE_TABLE)

    def summarize_table():
        with engine.connect() as connection:
            return connection.exec_driver_sql("SELECT count(*), sum(score) FROM results").one()

    def iter_transactions():
        size = -(-row_count // len(commits))
        return itertools.batched(map(make_row, range(row_count)), size, strict=False)

    def insert_with_aiopipe():
        reset_tables()
        commits.clear()
        rows = ap.range(row_count).map(make_row)
        asyncio.run(rows.write_sql(url, "results", job_name="job", on_commit=commits.append))
        return summarize_table()

    def insert_with_driver():
        reset_tables()
        statement = f"INSERT INTO results VALUES ({', '.join([placeholder] * 4)})"
        with contextlib.closing(connect()) as connection:
            for rows in iter_transactions():
                connection.cursor().executemany(statement, [tuple(row.values()) for row in rows])
                connection.commit()
        return summarize_table()

    def insert_with_sqlalchemy():
        reset_tables()
        table = sa.Table("results", sa.MetaData(), autoload_with=engine)
        for rows in iter_transactions():
            with engine.begin() as connection:
                connection.execute(table.insert(), rows)
        return summarize_table()

    implementations = {
        "aiopipe": insert_with_aiopipe,
        "driver executemany": insert_with_driver,
        "SQLAlchemy executemany": insert_with_sqlalchemy,
    }
    compare(f"write_sql, {title}", implementations, elements=row_count, rounds=3)
    engine.dispose()


def bench_sqlite():
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/results.db"
        compare_inserts("SQLite", f"sqlite:///{path}", lambda: sqlite3.connect(path), "?", 300_000)


def bench_postgresql():
    url = os.environ.get("AIOPIPE_BENCHMARK_POSTGRES")
    if not url:
        print("\nwrite_sql, PostgreSQL: not run; set AIOPIPE_BENCHMARK_POSTGRES")
        return
    import psycopg

    compare_inserts("PostgreSQL", url, lambda: psycopg.connect(url), "%s", 50_000)


if __name__ == "__main__":
    for case in select_cases(bench_sqlite, bench_postgresql):
        case()
