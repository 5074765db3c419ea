"""An in-process client, a real server, a real worker and one Chromium."""

import shutil
import socket
import threading
from contextlib import ExitStack

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

import flowfn.ui
from flowfn import SqliteSaver, Worker

MOUNT = "/ops"
QUIET = "quic background-networking component-update sync gpu"


def anyone(request, action, thread):
    return "ada"


@pytest.fixture(autouse=True)
def a_stall_cuts_no_list_short(monkeypatch):
    for module in ("_finding", "_evaluations"):
        monkeypatch.setattr(f"flowfn.ui.{module}.LONGEST_ASKING", 60)


class Client(TestClient):
    """Takes addresses without the mount's path, or with it."""

    def request(self, method, url, **options):
        is_bare = str(url).startswith("/") and not str(url).startswith(f"{MOUNT}/")
        return super().request(method, MOUNT + url if is_bare else url, **options)

    def submit(self, url, fields=None, **options):
        """Post a form, as a browser that has seen a page does."""
        if "flowfn_csrf" not in self.cookies:
            self.get("/nowhere")
        data = {"csrf": self.cookies.get("flowfn_csrf", ""), **(fields or {})}
        return self.post(url, data=data, **options)


def mounted(checkpointer, authorize):
    return Starlette(routes=[Mount(MOUNT, flowfn.ui.app(checkpointer, authorize=authorize))])


@pytest.fixture
def db(tmp_path):
    """One checkpointer, for tests that need not run on each kind as `saver` does."""
    with SqliteSaver(tmp_path / "ui.db", fsync=False) as checkpointer:
        yield checkpointer


@pytest.fixture
def connect():
    """`connect(checkpointer, authorize=anyone)` gives a client of the app, mounted under /ops."""
    with ExitStack() as stack:
        yield lambda checkpointer, authorize=anyone: stack.enter_context(
            Client(mounted(checkpointer, authorize))
        )


@pytest.fixture
def client(connect, db):
    return connect(db)


@pytest.fixture
def in_thread():
    """Run something until the test is over."""
    with ExitStack() as stack:

        def start(run, stop):
            def finish():
                while thread.is_alive():  # It may not have begun when it is first told.
                    stop()
                    thread.join(0.05)

            thread = threading.Thread(target=run)
            thread.start()
            stack.callback(finish)

        yield start


@pytest.fixture
def serve(in_thread):
    """`serve(checkpointer, authorize=anyone)` starts a server, and gives the app's address."""

    def start(checkpointer, authorize=anyone):
        listener = socket.create_server(("127.0.0.1", 0))
        app = mounted(checkpointer, authorize)
        config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}{MOUNT}"
        in_thread(lambda: server.run([listener]), lambda: setattr(server, "should_exit", True))
        return address

    return start


@pytest.fixture
def work(in_thread):
    """`work(*flows, **options)` starts a worker, and gives it."""

    def start(*flows, **options):
        worker = Worker(*flows, **{"poll_interval": 0.02, **options})
        in_thread(worker.run, worker.stop)
        return worker

    return start


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running in this thread, so it must not outlive the module.

    So the tests that use it have a file of their own, with no async test in it.
    """
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("Chromium is not installed.")
    with sync_playwright() as playwright:
        flags = [f"--disable-{each}" for each in QUIET.split()]
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def page(browser, in_thread):
    """A tab, which closes before the servers stop. An error of a script or of the CSP fails."""
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        yield page
    assert not errors
