"""A chat completions endpoint on loopback, with a token quota, bad requests and an expiring key."""

import collections
import http.server
import json
import math
import threading
import time


class ChatServer(http.server.ThreadingHTTPServer):
    """A context manager. It bills the length of each request's text, plus 20 tokens."""

    request_queue_size = 256

    def __init__(self, latency_seconds=0.02):
        super().__init__(("127.0.0.1", 0), _ChatHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.latency_seconds = latency_seconds
        self.billed_requests = []
        """The `(prompt, text)` of each successful call."""
        self.status_counts = collections.Counter()
        self.rejected_texts = set()
        self.key_expiry_count = math.inf
        """The number of billed requests at which the key expires."""
        self.throttle_period = None
        """If set, one request in this many receives a 429."""
        self.token_limit = math.inf
        self.window_seconds = 1.0
        self.charges = []
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception_info):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A killed client resets its connections."""

    def admit_request(self, prompt, text, token_count):
        """Return the status, and the Retry-After in seconds."""
        with self._lock:
            now = time.monotonic()
            window = [charge for charge in self.charges if charge[0] > now - self.window_seconds]
            status = 200
            retry_after = 0.02
            if len(self.billed_requests) >= self.key_expiry_count:
                status = 401
            elif text in self.rejected_texts:
                status = 400
            elif self.throttle_period and self.status_counts.total() % self.throttle_period == 1:
                status = 429
            elif sum(cost for _, cost in window) + token_count > self.token_limit:
                status = 429
                retry_after = window[0][0] + self.window_seconds - now
            else:
                self.charges.append((now, token_count))
                self.billed_requests.append((prompt, text))
            self.status_counts[status] += 1
            return status, retry_after


class _ChatHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt, text = (message["content"] for message in request["messages"])
        token_count = len(text) + 20
        status, retry_after = self.server.admit_request(prompt, text, token_count)
        response = {"error": {"message": http.HTTPStatus(status).phrase}}
        if status == 200:
            time.sleep(self.server.latency_seconds)
            message = {"role": "assistant", "content": f"{prompt} {len(text)}"}
            response = {"choices": [{"message": message}], "usage": {"total_tokens": token_count}}
        body = json.dumps(response).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if status == 429:
            self.send_header("retry-after-ms", str(retry_after * 1000))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
