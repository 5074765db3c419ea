"""A TCP proxy on localhost, in front of a test's own PostgreSQL, that breaks one commit."""

import re
import select
import socket
import threading
from contextlib import suppress

from tests.savers.servers import PASSWORD

# The end of a writing transaction, or of a change made outside one, and then "ready and idle".
_COMMITTED = re.compile(
    rb"C\0\0\0.(COMMIT|NOTIFY|INSERT 0 \d+|UPDATE \d+)\0Z\0\0\0\x05I$", re.DOTALL
)
_COMMIT = re.compile(rb"COMMIT(; NOTIFY .*)?\0$")


class Proxy:
    """At commit number `point`, it cuts the client off, and then calls `meanwhile`.

    `loses` is "reply", "request", or "time": the request arrives after `meanwhile`.
    """

    def __init__(self, postgres, loses="reply", meanwhile=lambda: None):
        self._postgres, self._loses, self._meanwhile = postgres, loses, meanwhile
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._stop, self._stopped = socket.socketpair()
        self._threads = []
        self.point, self.commits = None, 0
        port = self._listener.getsockname()[1]
        self.url = f"postgresql://tester:{PASSWORD}@127.0.0.1:{port}/postgres?sslmode=disable"

    def lead_to(self, postgres):
        """New connections go there, and the open ones stay, as when a name is moved."""
        self._postgres = postgres

    def break_at(self, point):
        self.point, self.commits = point, 0

    def __enter__(self):
        self._start(self._accept)
        return self

    def __exit__(self, *_):
        self._stop.close()
        for thread in self._threads:
            thread.join()
        self._stopped.close()

    def _start(self, target, *args):
        thread = threading.Thread(target=target, args=args)
        thread.start()
        self._threads.append(thread)

    def _readable(self, *sockets):
        ready = select.select([self._stopped, *sockets], [], [])[0]
        return None if self._stopped in ready else ready[0]

    def _accept(self):
        with self._listener:
            while self._readable(self._listener):
                self._start(self._relay, self._listener.accept()[0])

    def _relay(self, client):
        with client, socket.socket(socket.AF_UNIX) as server, suppress(OSError):
            server.connect(str(self._postgres.socket))
            while (sender := self._readable(client, server)) and (data := sender.recv(2**20)):
                if self._is_chosen(data, sender is client):
                    client.close()
                    self._meanwhile()
                    if self._loses == "time":
                        server.sendall(data)
                        server.recv(2**20)
                    return
                (server if sender is client else client).sendall(data)

    def _is_chosen(self, data, is_request):
        if self._loses == "reply":
            is_commit = not is_request and _COMMITTED.search(data)
        else:
            is_commit = is_request and _COMMIT.search(data)
        self.commits += bool(is_commit)
        return is_commit and self.commits == self.point
