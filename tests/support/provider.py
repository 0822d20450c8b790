"""A stand-in for a model provider with limits and faults, in several providers' formats."""

import gzip
import json
import math
import subprocess
import threading
import time
from collections import defaultdict
from contextlib import contextmanager

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import DataReceived, StreamEnded

from tests.support.model import JsonHandler, serving

TOKENS_IN, TOKENS_OUT = 7, 2


def refusal(status, message="no", retry_after=None, **fields):
    headers = {} if retry_after is None else {"retry-after": str(retry_after)}
    return status, {"error": {"message": message, **fields}}, headers


def certificate(folder):
    """The path of a new self-signed certificate for 127.0.0.1. Its key is beside it."""
    path = folder / "authority.pem"
    options = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=stand-in"
    names = ("-addext", "subjectAltName=IP:127.0.0.1", "-out", path, "-keyout", path.with_suffix(".key"))
    subprocess.run(["openssl", *options.split(), *names], check=True, capture_output=True)
    return path


class Provider:
    """`answer` gives the reply to a request's text. `faults[WORD]` are dealt out first to requests with it.

    A fault is a `refusal`, "drop" (no reply), "cut" (half of one), "blank", "hang", or a list of a stream's
    events. `edit` changes a reply's JSON.
    """

    def __init__(self, at_once=math.inf, per_second=math.inf, seconds=0.0, answer=lambda text: "all right"):
        self.at_once, self.per_second, self.seconds, self.answer = at_once, per_second, seconds, answer
        self.faults = defaultdict(list)
        self.fault_for = lambda text: next(
            (each.pop(0) for word, each in self.faults.items() if each and word in text), None
        )
        self.cost = lambda text: 1
        self.retry_after = None
        self.edit = lambda event: event
        self.requests = []
        self.answered = self.refused = self.most_at_once = self._inside = 0
        self._allowance, self._counted_at = 0, -math.inf
        self._lock = threading.Lock()

    def times_asked(self, word):
        return [moment for moment, text in self.requests if word in text]

    def admit(self, text):
        """None, or what goes wrong."""
        with self._lock:
            self.requests.append((now := time.monotonic(), text))
            if fault := self.fault_for(text):
                return fault
            self._allowance = min(
                self.per_second, self._allowance + (now - self._counted_at) * self.per_second
            )
            self._counted_at = now
            if self._inside >= self.at_once or self._allowance < self.cost(text):
                self.refused += 1
                return refusal(429, "Rate limit reached", self.retry_after)
            self._allowance -= self.cost(text)
            self._inside += 1
            self.most_at_once = max(self.most_at_once, self._inside)
        time.sleep(self.seconds)
        with self._lock:
            self._inside -= 1
            self.answered += 1
        return None

    def reply(self, path, request):
        """The status, headers and parts of the reply, and whether it is cut. None if there is no reply."""
        fault = self.admit(text := json.dumps(request))
        whole, streamed = {"content-type": "application/json"}, {"content-type": "text/event-stream"}
        if fault in ("drop", "hang"):
            return time.sleep(4 * (fault == "hang"))
        if fault == "blank":
            return 200, whole, ["\n \n"], False
        if isinstance(fault, tuple):
            return fault[0], whole | fault[2], [json.dumps(fault[1])], False
        if isinstance(fault, list):
            return 200, streamed, [f"data: {json.dumps(each)}\n\n" for each in fault], False
        if request.get("stream") or "streamGenerate" in path:
            return 200, streamed, _events(path, self.answer(text), self.edit), fault == "cut"
        return 200, whole, [json.dumps(self.edit(_whole(path, self.answer(text))))], fault == "cut"


@contextmanager
def providing(certificate=None, port=0, **options):
    provider = Provider(**options)

    class Handler(JsonHandler):
        def handle(self):
            return self.speak_http2() if self.rfile.peek(3).startswith(b"PRI") else super().handle()

        def do_GET(self):
            self.send(200, {"content-type": "application/json"}, ['{"data": []}'], False)

        def do_POST(self):
            if reply := provider.reply(self.path, self.body()):
                self.send(*reply)
            else:
                self.close_connection = True

        def body(self):
            if "content-length" in self.headers:
                return super().body()
            content = b""
            while size := int(self.rfile.readline(), 16):
                content += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
            return json.loads(gzip.decompress(content))

        def send(self, status, headers, parts, cut):
            chunks = [part.encode() for part in parts]
            self.send_response(status)
            if "gzip" in self.headers.get("accept-encoding", "") and len(chunks) == 1:
                chunks = [gzip.compress(chunks[0])]
                self.send_header("content-encoding", "gzip")
            for name, value in {"transfer-encoding": "chunked", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            for chunk in chunks[:1] if cut else [*chunks, b""]:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            self.close_connection |= cut

        def speak_http2(self):
            """Answers one request."""
            server, events = H2Connection(H2Configuration(client_side=False)), []
            server.initiate_connection()
            while not any(isinstance(each, StreamEnded) for each in events) and (data := self.rfile.read1()):
                events += server.receive_data(data)
            request = json.loads(b"".join(each.data for each in events if isinstance(each, DataReceived)))
            if reply := provider.reply("", request):
                status, headers, parts, cut = reply
                server.send_headers(1, [(":status", str(status)), *headers.items()])
                server.send_data(1, "".join(parts[:1] if cut else parts).encode(), end_stream=not cut)
                self.wfile.write(server.data_to_send())

    with serving(Handler, certificate, port) as url:
        provider.root, provider.url = url, f"{url}/v1"
        yield provider


def _whole(path, text):
    if "Content" in path:
        usage = {"promptTokenCount": TOKENS_IN, "candidatesTokenCount": TOKENS_OUT}
        return {
            "candidates": [{"content": {"role": "model", "parts": [{"text": text}]}}],
            "usageMetadata": usage,
        }
    usage = {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT}
    if path.endswith("/interactions"):
        steps = [{"type": "model_output", "content": [{"type": "text", "text": text}]}]
        counts = {f"total_{name}": count for name, count in usage.items()}
        return {"id": "1", "status": "completed", "steps": steps, "usage": counts}
    if path.endswith("/v2/chat"):
        message = {"role": "assistant", "content": [{"type": "text", "text": text}]}
        return {"id": "1", "finish_reason": "COMPLETE", "message": message, "usage": {"billed_units": usage}}
    if path.endswith("/messages"):
        return {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": text}],
            "usage": usage,
        }
    if path.endswith("/responses"):
        message = {"type": "message", "content": [{"type": "output_text", "text": text}]}
        return {"object": "response", "error": None, "output": [message], "usage": usage}
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    usage = {
        "prompt_tokens": TOKENS_IN,
        "completion_tokens": TOKENS_OUT,
        "total_tokens": TOKENS_IN + TOKENS_OUT,
    }
    return {
        "id": "1",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [choice],
        "usage": usage,
    }


def _events(path, text, edit):
    halves = text[:3], text[3:]
    if path.endswith("/messages"):
        events = [
            {"type": "message_start", "message": _whole(path, "") | {"content": []}},
            *(
                {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": each}}
                for each in halves
            ),
            {"type": "message_stop"},
        ]
        return [f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events]
    if "Content" in path:
        events = [_whole(path, each) for each in halves]
        events[-1]["candidates"][0]["finishReason"] = "STOP"
        return [f"data: {json.dumps(each)}\n\n" for each in events]
    events = [_whole(path, "") | {"choices": [{"index": 0, "delta": {"content": each}}]} for each in halves]
    events[-1]["choices"][0]["finish_reason"] = "stop"
    return [*(f"data: {json.dumps(edit(each))}\n\n" for each in events), "data: [DONE]\n\n"]
