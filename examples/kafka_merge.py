"""Merge the partitions of a Kafka topic by event time, into a JSON Lines file.

    python examples/kafka_merge.py 127.0.0.1:9092 events events.jsonl

Requires aiokafka. Each message is a JSON object, and each partition is sorted by its "time". It
runs until it is stopped, and may be killed at any time: the offsets are in the checkpoint, so each
row is written once. The consumer group receives them too, but only for lag monitoring.
"""

import argparse
import asyncio
import contextlib
import json
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition

import aiopipe as ap


def read_partition(consumer: AIOKafkaConsumer, partition: TopicPartition) -> ap.Dataset[Any]:
    async def fetch_page(offset: int | None) -> tuple[int, list[bytes]]:
        if offset is None:
            offset = (await consumer.beginning_offsets([partition]))[partition]
        consumer.seek(partition, offset)
        batches = await consumer.getmany(partition, timeout_ms=1000, max_records=100)
        messages = batches.get(partition, [])
        return await consumer.position(partition), [message.value for message in messages]

    consumer.assign([partition])
    return ap.unfold(None, fetch_page).map(json.loads)


async def run_job(arguments: argparse.Namespace) -> None:
    async with contextlib.AsyncExitStack() as stack:

        async def start_consumer() -> AIOKafkaConsumer:
            consumer = AIOKafkaConsumer(
                bootstrap_servers=arguments.servers,
                group_id="kafka_merge",
                enable_auto_commit=False,
                auto_offset_reset="none",  # An expired offset is lost data, so it must raise.
            )
            return await stack.enter_async_context(consumer)

        async with AIOKafkaConsumer(arguments.topic, bootstrap_servers=arguments.servers) as probe:
            partitions = sorted(probe.assignment())
        # One consumer for each partition, so that a partition that is ahead blocks no other.
        consumers = [await start_consumer() for _ in partitions]

        async def commit_offsets(commit: ap.Commit) -> None:
            offsets = commit.source_states
            for consumer, partition, offset in zip(consumers, partitions, offsets, strict=True):
                if offset is not None:
                    await consumer.commit({partition: offset})

        events = ap.merge(
            *map(read_partition, consumers, partitions, strict=True),
            order_by=lambda event: event["time"],
            idle_timeout=arguments.idle_timeout,
        )
        await events.write_jsonl(
            arguments.output_path,
            checkpoint=f"{arguments.output_path}.checkpoint",
            every=arguments.every,
            on_commit=commit_offsets,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("servers")
    parser.add_argument("topic")
    parser.add_argument("output_path")
    parser.add_argument("--every", type=float, default=1, help="seconds between commits")
    parser.add_argument("--idle-timeout", type=float, help="seconds to wait for a partition")
    asyncio.run(run_job(parser.parse_args()))
