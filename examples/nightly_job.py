"""A nightly job: fetch prices from a flaky, rate-limited service, and live through its outage.

    python examples/nightly_job.py [--items N]

The service is a small HTTP server that this script starts on localhost. It drops some requests,
answers 429 to a caller that is too quick, has lost one product, and goes down halfway.
"""

import argparse
import json
import tempfile
import threading
import time
import urllib.request
from collections import Counter, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.error import HTTPError

from flowfn import RetryPolicy, SqliteSaver, TooManyFailures, entrypoint, get_runtime, task

# The job


def is_worth_retrying(error: Exception) -> bool:
    return error.code >= 500 if isinstance(error, HTTPError) else isinstance(error, OSError)


RETRIES = RetryPolicy(
    initial_interval=0.02, max_attempts=6, retry_on=is_worth_retrying, retry_after=True
)
without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@task(retry_policy=RETRIES)
def fetch_price(product: int) -> int:
    # The address is context and no argument, so it may change between attempts.
    url = f"{get_runtime().context}/{product}"
    try:
        with without_proxy.open(url, timeout=30) as response:
            return json.load(response)["cents"]
    except HTTPError as error:
        error.close()
        raise


def price_list(products: int) -> dict:
    prices = fetch_price.map(
        range(products),
        concurrency=8,
        rate=150,
        return_exceptions=True,
        max_failures=5,
        progress="prices",
    )
    missing = [product for product, price in enumerate(prices) if isinstance(price, Exception)]
    return {"total": sum(price for price in prices if isinstance(price, int)), "missing": missing}


# The service


class Service(ThreadingHTTPServer):
    REQUESTS_PER_SECOND = 100
    request_queue_size = 64

    def __init__(self, down_from: int) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.down_from: int | None = down_from
        self.lost = {3}
        self.replies: Counter[int] = Counter()
        self._asked: set[int] = set()
        self._recent: deque[float] = deque(maxlen=self.REQUESTS_PER_SECOND)
        self._lock = threading.Lock()

    def status_for(self, product: int) -> int:
        with self._lock:
            status = self._decide(product, time.monotonic())
            self.replies[status] += 1
            return status

    def _decide(self, product: int, now: float) -> int:
        if self.down_from is not None and product >= self.down_from:
            return 503
        if len(self._recent) == self._recent.maxlen and now - self._recent[0] < 1:
            return 429
        self._recent.append(now)
        if product % 10 == 7 and product not in self._asked:
            self._asked.add(product)
            return 500
        return 404 if product in self.lost else 200

    def report(self) -> None:
        counts = ", ".join(f"{count} x {status}" for status, count in sorted(self.replies.items()))
        print(f"  the service replied: {counts}")
        self.replies.clear()


class Handler(BaseHTTPRequestHandler):
    server: Service

    def do_GET(self) -> None:
        product = int(self.path.lstrip("/"))
        status = self.server.status_for(product)
        body = json.dumps({"cents": 100 + product}).encode() if status == 200 else b""
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "1")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


# One night


def night(service: Service, saver: SqliteSaver, products: int) -> None:
    flow = entrypoint(checkpointer=saver)(price_list)
    thread = flow.thread("tonight", context=f"http://127.0.0.1:{service.server_port}")

    print(f"The service fails from product {service.down_from} on.")
    try:
        thread.run(products)
    except TooManyFailures as error:
        print(f"  stopped early: {error.__cause__}")
    service.report()

    print("It is back. The same call goes on with what is left.")
    service.down_from = None
    print(f"  {thread.run(products).value}")
    service.report()

    print("The lost product is found. Only what failed is redone.")
    service.lost.clear()
    thread.redo(failed=True)
    print(f"  {thread.run(products).value}")
    service.report()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, default=400, help="default: 400")
    products = parser.parse_args().items
    if products < 20:
        parser.error("--items must be at least 20")
    with tempfile.TemporaryDirectory() as folder, Service(products // 2) as service:
        threading.Thread(target=service.serve_forever).start()
        try:
            with SqliteSaver(Path(folder, "runs.db")) as saver:
                night(service, saver, products)
        finally:
            service.shutdown()


if __name__ == "__main__":
    main()
