"""An HTTP server and moto's S3 server on loopback. Import the fixtures that a test module needs."""

import contextlib
import hashlib
import http.server
import logging
import os
import re
import threading
import time
import urllib.parse

import pytest


class FileServer(http.server.ThreadingHTTPServer):
    """An HTTP server for in-memory files, with attributes that inject faults."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {}
        self.requests = []
        """The file name and the headers of each request."""
        self.supports_ranges = True
        self.sends_content_length = True
        self.headers = {}
        self.latency = 0
        self.statuses = []
        """Error statuses with which to answer the next requests."""
        self.error_headers = {}
        """Sent with each of `statuses`."""
        self.has_etags = True
        self.states_total = True
        self.max_range_length = None
        """Serve only this many bytes of a longer range."""
        self.truncate_after = None
        """Close the connection after this many bytes of each body."""
        self.max_body_length = None
        """Omit a longer body, which is how truncation appears to a slow aiohttp client."""
        self.on_request = lambda name: None

    def put(self, name, content):
        self.files[name] = (content, f'"{hashlib.sha256(content).hexdigest()}"')
        return self.url(name)

    def url(self, name):
        return f"http://127.0.0.1:{self.server_port}/{name}"


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server = self.server
        name = urllib.parse.unquote(self.path[1:].partition("?")[0])
        server.requests.append((name, dict(self.headers)))
        server.on_request(name)
        time.sleep(server.latency)
        if server.statuses:
            self.send_response(server.statuses.pop(0))
            for header in {**server.error_headers, "Content-Length": 0}.items():
                self.send_header(*header)
            return self.end_headers()
        if name not in server.files:
            return self.send_error(404)
        content, etag = server.files[name]
        headers = ({"ETag": etag} if server.has_etags else {}) | server.headers
        body = memoryview(content)
        range_match = re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if server.supports_ranges and range_match:
            start = int(range_match[1])
            body = body[start : int(range_match[2] or len(content)) + 1]
            if not body:
                return self.send_error(416)
            body = body[: server.max_range_length]
            total = len(content) if server.states_total else "*"
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{total}"
        headers.update(
            {"Content-Length": len(body)}
            if server.sends_content_length
            else {"Connection": "close"}
        )
        self.send_response(206 if "Content-Range" in headers else 200)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            is_too_long = server.max_body_length and len(body) > server.max_body_length
            sent = body[: 0 if is_too_long else server.truncate_after]
            self.wfile.write(sent)
            self.close_connection |= len(sent) < len(body)

    do_HEAD = do_GET


@contextlib.contextmanager
def serve_http():
    with FileServer() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@pytest.fixture
def http_server():
    with serve_http() as server:
        yield server


class Bucket:
    """An S3 bucket on moto's server. `options` are its `storage_options`."""

    def __init__(self, endpoint):
        import s3fs

        self.options = {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": endpoint}
        self.system = s3fs.S3FileSystem(**self.options, skip_instance_cache=True)
        self.system.mkdir("bucket")

    def put(self, name, content):
        self.system.pipe(self.url(name), content)
        return self.url(name)

    def url(self, name):
        return f"s3://bucket/{name}"


@pytest.fixture(scope="module")
def s3():
    """A bucket shared by the tests of a module, isolated from any real credentials."""
    from moto.backends import get_backend
    from moto.server import ThreadedMotoServer
    from werkzeug.serving import WSGIRequestHandler

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setattr(logging.getLogger("werkzeug"), "disabled", True)
        # Both werkzeug and moto add a Server header, and aiohttp's debug mode rejects two.
        patch.setattr(WSGIRequestHandler, "send_response", WSGIRequestHandler.send_response_only)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        patch.setenv("AWS_ENDPOINT_URL", endpoint)  # Calls without options also use moto.
        try:
            yield Bucket(endpoint)
        finally:
            server.stop()
            get_backend("s3").reset()
