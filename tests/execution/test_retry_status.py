"""Which HTTP statuses `retry` repeats, with real clients against a loopback server."""

import collections
import contextlib
import http.server
import threading
import urllib.request

import aiohttp
import httpx
import openai
import pytest
import requests

import aiopipe as ap

PERMANENT_STATUSES = [400, 401, 403, 404, 422]
TRANSIENT_STATUSES = [408, 409, 425, 429, 500, 503]


@pytest.fixture
def server():
    """Yield a URL that answers `/STATUS/...` with that status, and the request counts."""
    request_counts = collections.Counter()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status = int(self.path.split("/")[1])
            request_counts[status] += 1
            self.send_error(status)

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", request_counts
        running.shutdown()


async def get_with_aiohttp(url):
    async with aiohttp.ClientSession() as session:
        await session.get(url, raise_for_status=True)


def get_with_httpx(url):
    httpx.get(url, trust_env=False, verify=False).raise_for_status()


def get_with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url).raise_for_status()


def get_with_urllib(url):
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)
    except urllib.error.HTTPError as error:
        with contextlib.closing(error):
            raise


def get_with_openai(url):
    http_client = openai.DefaultHttpxClient(trust_env=False, verify=False)
    with openai.OpenAI(base_url=url, api_key="-", max_retries=0, http_client=http_client) as client:
        client.models.list()


def get_with_wrapped_error(url):
    try:
        get_with_httpx(url)
    except httpx.HTTPError as error:
        raise RuntimeError("the request failed") from error


def count_requests(server, send_request, **options):
    url, request_counts = server
    urls = [f"{url}/{status}" for status in PERMANENT_STATUSES + TRANSIENT_STATUSES]
    assert list(ap.from_iterable(urls).map(send_request, **options).ignore_errors()) == []
    return request_counts


@pytest.mark.parametrize(
    ("send_request", "executor"),
    [
        (get_with_aiohttp, None),
        (get_with_httpx, None),
        (get_with_requests, None),
        (get_with_urllib, None),
        (get_with_openai, None),
        (get_with_wrapped_error, None),
        (get_with_wrapped_error, "process"),
    ],
)
def test_default_retry_repeats_only_transient_statuses(server, send_request, executor):
    counts = count_requests(server, send_request, retry=ap.Retry(2, backoff=0), executor=executor)
    assert counts == dict.fromkeys(PERMANENT_STATUSES, 1) | dict.fromkeys(TRANSIENT_STATUSES, 2)


def test_on_overrides_the_default(server):
    counts = count_requests(server, get_with_urllib, retry=ap.Retry(2, on=Exception, backoff=0))
    assert counts == dict.fromkeys(PERMANENT_STATUSES + TRANSIENT_STATUSES, 2)


def test_error_names_the_override(server):
    url, _ = server
    with pytest.raises(urllib.error.HTTPError, match=r"HTTP 401 is not retried.*Retry\(on="):
        list(ap.from_iterable([f"{url}/401"]).map(get_with_urllib, retry=5))
