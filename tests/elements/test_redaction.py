"""Credentials stay out of checkpoints, labels, graphs and error notes."""

import asyncio
import collections
import types
import urllib.request

import aiohttp
import httpx
import openai
import pytest
import requests

import aiopipe as ap
from aiopipe.checkpoint import blob
from aiopipe.elements.redaction import redact_text
from tests.support.helpers import save_checkpoint_after

SECRET = "hunter2"
URL = f"http://api.invalid/v1?key={SECRET}"
HEADERS = {"Authorization": f"Bearer {SECRET}", "X-Tenant": SECRET}
Request = collections.namedtuple("Request", "url headers")


class StatusError(Exception):
    def __init__(self, *args, **attributes):
        super().__init__(*args)
        vars(self).update(attributes)


@ap.register
class RegisteredError(StatusError):
    pass


@ap.register
class RegisteredRequest:
    def __init__(self):
        self.url = URL


def save_error(error):
    """Return a checkpoint that holds `error`, and the error restored from it."""
    with ap.range(1).iterator() as iterator:
        iterator.user_state["error"] = error
        checkpoint = iterator.checkpoint()
    with ap.range(1).iterator(checkpoint) as iterator:
        return checkpoint, iterator.user_state["error"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("GET https://u:p@h/a?x=1&y=2 failed", "GET https://h/a failed"),
        ("url='http://h/a?token', status=401", "url='http://h/a', status=401"),
        ("url: /v1?q=it's&key=1 (Caused by X)", "url: /v1 (Caused by X)"),
        ("postgresql://user:p@ss@host/db", "postgresql://host/db"),
        ("{'x-api-key': 'k', 'n': 'v'}", "{'x-api-key': '...', 'n': 'v'}"),
        ("[(b'Cookie', b'a=1')]", "[(b'Cookie', '...')]"),
        ("Authorization: Bearer k\nHost: h", "Authorization: ...\nHost: h"),
        ("Illegal header value b'Bearer k\\n'", "Illegal header value '...'"),
        ("postgresql://user:a/b?c@host/db", "postgresql://host/db"),
        ("http://host:80/@name", "http://host:80/@name"),
        ("wss://host/stream?token", "wss://host/stream"),
        ("s3://bucket/part-?.csv", "s3://bucket/part-?.csv"),
        ("unexpected token: 'x'. Why? a=b", "unexpected token: 'x'. Why? a=b"),
    ],
)
def test_redact_text_removes_only_credentials(text, expected):
    assert redact_text(text) == expected
    assert redact_text(expected) == expected


@pytest.mark.parametrize("error_class", [StatusError, RegisteredError])
def test_saved_error_keeps_other_attributes(error_class):
    request = Request(URL, list(HEADERS.items()))
    response = types.SimpleNamespace(headers=HEADERS)
    error = error_class(URL, status_code=401, headers=HEADERS, request=request, response=response)
    error.add_note(f"while calling {URL}")
    checkpoint, restored = save_error(error)
    assert SECRET.encode() not in checkpoint
    assert (restored.status_code, restored.headers) == (401, {})
    assert str(restored) == restored.request.url == "http://api.invalid/v1"
    assert error.headers == HEADERS


@pytest.mark.parametrize(
    "error",
    [
        StatusError(401, HEADERS, headers=HEADERS),
        RuntimeError(401, {"Authorization": SECRET}),
        RuntimeError({"request_headers": {"X-Api-Key": SECRET}}),
        RuntimeError({URL}, RegisteredRequest()),
        OSError(2, "missing", URL),
        ValueError(URL.encode()),
        ExceptionGroup("several", [ValueError(URL)]),
    ],
)
def test_saved_error_omits_credentials_in_args(error):
    checkpoint, restored = save_error(error)
    assert SECRET.encode() not in checkpoint
    assert type(restored).__name__ == type(error).__name__


async def request_with_aiohttp(url):
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await session.get(url, headers=HEADERS)


async def request_with_httpx(url):
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        response = await client.get(url.replace("://", f"://u:{SECRET}@"), headers=HEADERS)
        response.raise_for_status()


async def request_with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        response = await asyncio.to_thread(session.get, url, headers=HEADERS)
        response.raise_for_status()


async def request_with_urllib(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        await asyncio.to_thread(opener.open, urllib.request.Request(url, headers=HEADERS))
    except urllib.error.HTTPError as error:
        error.close()
        raise


async def request_with_openai(url):
    http_client = openai.DefaultAsyncHttpxClient(trust_env=False)
    base_url = url.partition("?")[0]
    async with openai.AsyncOpenAI(
        api_key=SECRET, base_url=base_url, http_client=http_client
    ) as api:
        await api.models.list(extra_query={"key": SECRET})


@pytest.mark.parametrize(
    "send_request",
    [
        request_with_aiohttp,
        request_with_httpx,
        request_with_requests,
        request_with_urllib,
        request_with_openai,
    ],
)
async def test_saved_client_error_omits_credentials(send_request):
    async def reject(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        head = f"HTTP/1.1 401 No\r\nSet-Cookie: id={SECRET}\r\nContent-Length: 0\r\n\r\n"
        writer.write(head.encode())
        writer.close()

    async with await asyncio.start_server(reject, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        with pytest.raises(Exception, match="401") as raised:
            await send_request(f"http://127.0.0.1:{port}/v1?key={SECRET}")
    checkpoint, restored = save_error(raised.value)
    assert SECRET.encode() not in checkpoint
    assert "401" in str(restored)


def fetch_page(cursor):
    return None, [1, 2]


@pytest.mark.parametrize("cursor", [URL, URL.encode(), {"url": URL}])
async def test_unfold_cursor_is_not_displayed_or_stored(cursor):
    dataset = ap.unfold(cursor, fetch_page)
    graph = dataset.to_graph()
    assert SECRET not in f"{dataset!r} {dataset} {graph}"
    checkpoint = await save_checkpoint_after(dataset, 1)
    assert SECRET.encode() not in checkpoint
    assert list(dataset.iterator(checkpoint)) == [2]
    assert list(graph["placeholders"]) == ["unfold.cursor"]


async def test_restore_detects_changed_query_string():
    checkpoint = await save_checkpoint_after(ap.unfold(URL, fetch_page), 1)
    with pytest.raises(ap.CheckpointError, match="cursor") as raised:
        ap.unfold(f"{URL}&page=2", fetch_page).iterator(checkpoint)
    assert SECRET not in str(raised.value)


async def test_checkpoint_with_verbatim_cursor_matches():
    dataset = ap.unfold(URL, fetch_page)
    contents = blob.unpack(await save_checkpoint_after(dataset, 1))
    contents.pipeline[0]["identity"]["cursor"] = URL
    assert list(dataset.iterator(blob.pack(contents))) == [2]
