"""Per-sensor windows and alerts, from a Redis stream to SQLite.

    python examples/redis_alerts.py redis://127.0.0.1:6379 sensors.db

Requires redis and aiopipe[sql]. It reads entries such as `XADD readings * sensor a time 5 value 20`
until it is stopped. It may be killed at any time: each row is inserted once, and an entry is
acknowledged only after a commit covers it.
"""

import argparse
import asyncio
from typing import Any

import redis.asyncio as redis

import aiopipe as ap

STREAM = "readings"
GROUP = "alerts"
PAGE_SIZE = 100
WINDOW_SECONDS = 60
ALERT_THRESHOLD = 90

type Row = dict[str, Any]


def parse_reading(fields: dict[str, str]) -> Row:
    return {
        "sensor": fields["sensor"],
        "time": int(fields["time"]),
        "value": float(fields["value"]),
    }


def add_reading(accumulator: tuple[int, float], reading: Row) -> tuple[int, float]:
    count, total = accumulator
    return count + 1, total + reading["value"]


def make_mean_row(window: ap.TimeWindow[Any]) -> Row:
    count, total = window.value
    return {"kind": "mean", "sensor": window.key, "time": window.start, "value": total / count}


def build_rows(readings: ap.Dataset[Row]) -> ap.Dataset[Row]:
    for_windows, for_alerts = readings.tee()
    windows = for_windows.time_window(
        WINDOW_SECONDS,
        time=lambda reading: reading["time"],
        key=lambda reading: reading["sensor"],
        watermark="key",  # Each sensor has its own clock.
        initial=(0, 0.0),
        reduce=add_reading,
    )
    alerts = for_alerts.filter(lambda reading: reading["value"] > ALERT_THRESHOLD)
    return ap.merge(windows.map(make_mean_row), alerts.map(lambda row: {"kind": "alert", **row}))


async def run_job(redis_url: str, database_path: str, commit_interval: float) -> None:
    async with redis.from_url(redis_url, decode_responses=True) as client:

        async def fetch_page(last_id: str) -> tuple[str, list[dict[str, str]]]:
            # Entries that were delivered before a crash are pending, and come before the new ones.
            for start_id in (last_id, ">"):
                streams = await client.xreadgroup(
                    GROUP, "job", {STREAM: start_id}, count=PAGE_SIZE, block=1000
                )
                if streams and (entries := streams[0][1]):
                    return entries[-1][0], [fields for _, fields in entries]
            return last_id, []

        async def acknowledge_entries(commit: ap.Commit) -> None:
            (last_id,) = commit.source_states
            while last_id and (
                pending := await client.xpending_range(STREAM, GROUP, "-", last_id, PAGE_SIZE)
            ):
                await client.xack(STREAM, GROUP, *[entry["message_id"] for entry in pending])

        try:
            await client.xgroup_create(STREAM, GROUP, id="0", mkstream=True)
        except redis.ResponseError as error:
            if "BUSYGROUP" not in str(error):
                raise
        await build_rows(ap.unfold("0", fetch_page).map(parse_reading)).write_sql(
            f"sqlite:///{database_path}",
            "results",
            job_name="redis_alerts",
            columns={"kind": str, "sensor": str, "time": int, "value": float},
            every=commit_interval,
            on_commit=acknowledge_entries,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("redis_url")
    parser.add_argument("database_path")
    parser.add_argument("--every", type=float, default=1, help="seconds between commits")
    arguments = parser.parse_args()
    asyncio.run(run_job(arguments.redis_url, arguments.database_path, arguments.every))
