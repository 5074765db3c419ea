"""A local server that speaks OpenAI's chat completions and Responses API, plain and streamed.

    with OpenAIServer([Call("add", a=1, b=2), "It is 3."]) as server:
        client = OpenAI(base_url=server.url, api_key="dummy")

A reply is text, a `Call`, or a list of those. It follows from the conversation alone, so a request
that is repeated gets the same one, though with new ids, as it would from a real provider.
"""

import json
import re
import socket
import threading
import time
import traceback
import uuid
from contextlib import suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

OUT_OF_TOKENS = object()
"""As the last part of a reply, has a chat completion say that its length has ended it."""


class Call:
    """A tool call. Give text in place of keywords for arguments that are not valid JSON."""

    def __init__(self, name, text=None, /, **arguments):
        self.name, self.arguments = name, json.dumps(arguments) if text is None else text


class Request:
    """What a client sent, in the same terms for both APIs."""

    def __init__(self, body):
        self.body = body
        items = body.get("messages") or body["input"]
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        self.said = [(_role_of(item), _text_of(item)) for item in items]
        if body.get("instructions"):
            self.said.insert(0, ("system", body["instructions"]))
        roles = [role for role, _ in self.said]
        pairs = zip([None, *roles], roles, strict=False)
        # How many replies the conversation has. In the Responses API, one may be several items.
        self.turn = sum(role == "assistant" != before for before, role in pairs)

    def texts(self, role):
        """What the "system", the "user", the "assistant" or a "tool" has said."""
        return [text for each, text in self.said if each == role]


def _role_of(item):
    role = item.get("role") or ("tool" if item["type"].endswith("_output") else "assistant")
    return "system" if role == "developer" else role


def _text_of(item):
    content = item.get("content") or item.get("output") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


class OpenAIServer(ThreadingHTTPServer):
    """`script` is a list with a reply for each turn, or a function of the `Request`.

    `faults` has, for each turn, what happens to its first requests: "429", "dropped", "cut off" or
    "stalled". `requests` has all that came, and `log` has the turn and the fate of each. `calls`
    has "model 0" for a request of turn 0, and so on, in order with the labels given to `note`.
    """

    def __init__(self, script, faults=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = script if callable(script) else lambda request: script[request.turn]
        self.faults, self.requests, self.log, self.calls = faults or {}, [], [], []
        self.in_flight = lambda label: None  # Called while the caller waits for the rest.
        self.is_stalling, self.released = threading.Event(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()


def note(url, label):
    """Add a tool's call to the `calls` of the server at `url`, from any process."""
    connection = HTTPConnection(urlsplit(url).netloc)
    try:
        connection.request("POST", "/note", json.dumps(label))
        connection.getresponse().read()
    finally:
        connection.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # Tests kill their clients.
            self.handle_one_request()

    def do_POST(self):
        sent = self.rfile.read(length := int(self.headers["Content-Length"]))
        if len(sent) < length:
            return
        if self.path == "/note":
            self.server.calls.append(label := json.loads(sent))
            self.server.in_flight(label)
            self._begin(200, "text/plain", b"")
        else:
            self._answer(Request(json.loads(sent)))

    def _answer(self, request):
        server, label = self.server, f"model {request.turn}"
        fate = (server.faults.get(request.turn) or ["completed"]).pop(0)
        server.requests.append(request)
        server.log.append((request.turn, fate))
        server.calls.append(label)
        if fate == "dropped":
            return self.connection.shutdown(socket.SHUT_RDWR)
        if fate == "429":
            return self._refuse(429, "Slow down")
        try:
            kind, (first, *rest) = self._reply_to(request)
        except Exception:
            return self._refuse(400, f"The script failed: {traceback.format_exc()}")
        self._begin(200, kind, b"".join([first, *rest]))
        self.wfile.write(first)
        server.in_flight(label)
        if fate == "completed":
            self.wfile.write(b"".join(rest))
        elif fate == "stalled":
            server.is_stalling.set()
            server.released.wait()
        return None

    def _reply_to(self, request):
        """The content type, and the body in at least two pieces."""
        reply = self.server.script(request)
        parts = reply if isinstance(reply, list) else [reply]
        api = _response if self.path.endswith("/responses") else _completion
        whole, events = api(parts, request.body["model"])
        if not request.body.get("stream"):
            body = json.dumps(whole).encode()
            return "application/json", [body[:1], body[1:]]
        return "text/event-stream", [f"{event}\n\n".encode() for event in events]

    def _refuse(self, status, message):
        body = json.dumps({"error": {"message": message}}).encode()
        self._begin(status, "application/json", body)
        self.wfile.write(body)

    def _begin(self, status, kind, body):
        self.send_response(status)
        headers = {"Content-Type": kind, "Content-Length": len(body), "Connection": "close"}
        for name, value in {**headers, "retry-after-ms": 1}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def _new_id(prefix):
    return f"{prefix}_{uuid.uuid4().hex[:12]}"


def _pieces(part):
    """Text is streamed word by word, and arguments in two pieces."""
    if isinstance(part, Call):
        return [part.arguments[:4], part.arguments[4:]]
    return re.findall(r"\S+\s*|\s+", part)


def _completion(parts, model):
    """A chat completion, and the events that stream it."""
    text, calls = "".join(part for part in parts if isinstance(part, str)), []
    deltas = [{"role": "assistant", "content": piece} for piece in _pieces(text)]
    for index, part in enumerate(part for part in parts if isinstance(part, Call)):
        call, (first, rest) = {"id": _new_id("call"), "type": "function"}, _pieces(part)
        calls.append({**call, "function": {"name": part.name, "arguments": part.arguments}})
        opening = {"index": index, **call, "function": {"name": part.name, "arguments": first}}
        deltas.append({"role": "assistant", "tool_calls": [opening]})
        deltas.append({"tool_calls": [{"index": index, "function": {"arguments": rest}}]})
    message = {"role": "assistant", "content": text}
    if calls:
        message |= {"content": text or None, "tool_calls": calls}
    head = {"id": _new_id("chatcmpl"), "created": int(time.time()), "model": model}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    reason = "length" if OUT_OF_TOKENS in parts else "tool_calls" if calls else "stop"
    ending = {"index": 0, "finish_reason": reason}
    chunks = [{"choices": [{"index": 0, "delta": d, "finish_reason": None}]} for d in deltas]
    chunks.append({"choices": [{**ending, "delta": {}}], "usage": usage})
    events = [json.dumps({**head, "object": "chat.completion.chunk", **each}) for each in chunks]
    whole = {**head, "object": "chat.completion", "choices": [{**ending, "message": message}]}
    return {**whole, "usage": usage}, [f"data: {event}" for event in [*events, "[DONE]"]]


def _response(parts, model):
    """A response of the Responses API, and the events that stream it."""
    head = {"id": _new_id("resp"), "object": "response", "created_at": int(time.time())}
    head |= {"model": model, "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    begun, output = {"response": {**head, "status": "in_progress", "output": []}}, []
    events = [("created", begun), ("in_progress", begun)]
    for index, part in enumerate(parts):
        item, empty, inner = _call_item(part) if isinstance(part, Call) else _text_item(part)
        output.append(item := {**item, "status": "completed"})
        place, opening = {"output_index": index}, {**item, **empty, "status": "in_progress"}
        events.append(("output_item.added", {**place, "item": opening}))
        events += [(kind, {**place, "item_id": item["id"], **rest}) for kind, rest in inner]
        events.append(("output_item.done", {**place, "item": item}))
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    whole = {**head, "status": "completed", "output": output, "usage": usage}
    numbered = [
        {"type": f"response.{kind}", "sequence_number": number, **rest}
        for number, (kind, rest) in enumerate([*events, ("completed", {"response": whole})])
    ]
    return whole, [f"event: {each['type']}\ndata: {json.dumps(each)}" for each in numbered]


def _call_item(call):
    """An item of a response, what it has when it is announced, and the events that fill it."""
    named = {"name": call.name, "arguments": call.arguments}
    item = {"type": "function_call", "id": _new_id("fc"), "call_id": _new_id("call"), **named}
    deltas = [("function_call_arguments.delta", {"delta": piece}) for piece in _pieces(call)]
    return item, {"arguments": ""}, [*deltas, ("function_call_arguments.done", named)]


def _text_item(text):
    part = {"type": "output_text", "text": text, "annotations": []}
    item = {"type": "message", "id": _new_id("msg"), "role": "assistant", "content": [part]}
    events = [
        ("content_part.added", {"part": {**part, "text": ""}}),
        *(("output_text.delta", {"delta": piece, "logprobs": []}) for piece in _pieces(text)),
        ("output_text.done", {"text": text, "logprobs": []}),
        ("content_part.done", {"part": part}),
    ]
    return item, {"content": []}, [(kind, {"content_index": 0, **rest}) for kind, rest in events]
