"""Serve a growing JSON Lines file as server-sent events.

    python examples/server_sent_events.py events.jsonl

Requires fastapi and uvicorn. The id of an event is its index in the file, so the file must be
append-only. A client that reconnects with `Last-Event-ID` continues after that event.
"""

import argparse
from collections.abc import AsyncIterator
from typing import Annotated

import uvicorn
from fastapi import FastAPI, Header
from fastapi.sse import EventSourceResponse, ServerSentEvent

import aiopipe as ap


def make_app(path: str) -> FastAPI:
    app = FastAPI()
    events = ap.read_jsonl(path, follow=True).enumerate()

    @app.get("/events", response_class=EventSourceResponse)
    async def stream_events(
        last_event_id: Annotated[int | None, Header(ge=0)] = None,
    ) -> AsyncIterator[ServerSentEvent]:
        skip_count = 0 if last_event_id is None else last_event_id + 1
        # A disconnect cancels this generator, and leaving the block closes the file.
        async with events.skip(skip_count).iterator() as iterator:
            async for index, event in iterator:
                yield ServerSentEvent(data=event, id=str(index))

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    uvicorn.run(make_app(arguments.path), host="127.0.0.1", port=arguments.port)
