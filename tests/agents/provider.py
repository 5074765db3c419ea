"""A local server that speaks OpenAI's chat protocol, and an agent that talks to it."""

import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ANSWER = ["The ", "sum ", "is ", "6."]


def deltas(turn):
    """Three turns call `add`, with its arguments in two pieces. The fourth answers."""
    if turn == 3:
        return [{"role": "assistant", "content": word} for word in ANSWER]
    arguments = json.dumps({"a": turn, "b": 1})
    function = {"name": "add", "arguments": arguments[:4]}
    first = {"index": 0, "id": f"call_{turn}", "type": "function", "function": function}
    rest = {"index": 0, "function": {"arguments": arguments[4:]}}
    return [{"role": "assistant", "tool_calls": [first]}, {"tool_calls": [rest]}]


class Provider(ThreadingHTTPServer):
    """`faults` has, for each turn, what happens to its first requests."""

    def __init__(self, faults):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.faults, self.log, self.bodies = faults, [], []
        self.is_stalling, self.released = threading.Event(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        server, self.close_connection = self.server, True
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        fate = (server.faults.get(turn) or ["completed"]).pop(0)
        server.log.append((turn, fate))
        server.bodies.append(body)
        if fate == "dropped":
            self.connection.shutdown(socket.SHUT_RDWR)
        elif fate == "429":
            self._begin(429, "application/json", b'{"error": {"message": "Slow down"}}')
        else:
            events = [self._event(delta) for delta in deltas(turn)]
            whole = b"".join([*events, self._event({}, "stop"), b"data: [DONE]\n\n"])
            self._begin(200, "text/event-stream", whole, None if fate == "completed" else events[0])
        if fate == "stalled":
            server.is_stalling.set()
            server.released.wait()

    def _begin(self, status, kind, whole, part=None):
        self.send_response(status)
        headers = {"Content-Type": kind, "Content-Length": len(whole), "Connection": "close"}
        for name, value in {**headers, "retry-after-ms": 1}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(part or whole)

    def _event(self, delta, reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        chunk = {"id": "c", "object": "chat.completion.chunk", "model": "m", "choices": [choice]}
        return f"data: {json.dumps(chunk)}\n\n".encode()

    def log_message(self, *_):
        pass


def adder(model, folder):
    from flowfn.agents import create_agent

    def add(a: int, b: int) -> int:
        """Add two numbers."""
        with Path(folder, "calls").open("a") as calls:
            calls.write(str(a))
        return a + b

    return create_agent(model, [add], checkpointer=Path(folder, "runs.db"))


def client(url, **options):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="m", base_url=url, api_key="dummy", **options)


THREAD = {"configurable": {"thread_id": "1"}}

if __name__ == "__main__":
    agent = adder(client(sys.argv[1]), sys.argv[2])
    list(agent.stream({"messages": "Add"}, THREAD, stream_mode="messages"))
