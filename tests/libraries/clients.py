"""Real HTTP clients, each with credentials, and a local server that fails as its path says."""

import asyncio
import json
import socket
import threading
import urllib.request
from base64 import b64encode
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import anthropic
import botocore.config
import botocore.session
import httpx
import openai
import requests

KEY, SHORT_KEY, COOKIE, PASSWORD = "sk-bearer-7f3a9c", "zq9-k3y", "crumb-51d0e2", "pw7"
OTHER_KEY, TOKEN, SIGNATURE = "key-88b1c4d6", "token-e94f27aa", "signed-3c6b90"
SECRETS = [KEY, SHORT_KEY, COOKIE, f":{PASSWORD}@", f"ada:{PASSWORD}", OTHER_KEY, TOKEN, SIGNATURE]
SECRETS += [b64encode(f"ada:{PASSWORD}".encode()).decode().rstrip("="), "AWS4-HMAC-SHA256 Cred"]
HEADERS = {"Authorization": f"Bearer {KEY}", "X-Api-Key": OTHER_KEY, "Cookie": f"id={COOKIE}"}
QUERY = f"?key={SHORT_KEY}&X-Amz-Signature={SIGNATURE}&X-Amz-Security-Token={TOKEN}"
COMPLAINT = "the shelf is empty"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault, *headers = self.path.split("/")[1].split("+")
        headers = dict(header.split("=") for header in headers)
        error = {"type": "overloaded_error", "message": COMPLAINT}
        body = json.dumps({"type": "error", "error": error})
        if token := self.headers.get("X-Amz-Security-Token"):  # S3 repeats what was signed.
            body = f"<Error><Code>SlowDown</Code><Message>{COMPLAINT}</Message><Token-0>{token}"
            body += f"</Token-0><CanonicalRequest>GET\nx-amz-security-token:{token}\n"
            body += "</CanonicalRequest></Error>"
        if fault == "silence":
            self.rfile.read(1)  # Until the client gives up.
        elif fault == "overload":
            self.reply(200, f"event: error\ndata: {body}\n\n", {})
        elif fault == "cut":
            self.reply(200, "data: {", {"Content-Length": "1000"})
        elif fault == "redirect":
            self.reply(307, "", {"Location": self.path.replace("redirect", "503")})
        elif fault != "drop":
            self.reply(int(fault), body, headers)

    do_POST = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        usual = {"Content-Length": len(body), "Set-Cookie": f"id={COOKIE}; Path=/"}
        for name, value in {**usual, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """Gives a function that has a client meet a fault."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()

        def call(client, fault):
            port = deaf.getsockname()[1] if fault == "refusal" else server.server_port
            CLIENTS[client](f"http://127.0.0.1:{port}/{fault}/", 0.05 if fault == "silence" else 60)

        try:
            yield call
        finally:
            server.shutdown()


def with_password(url):
    return url.replace("://", f"://ada:{PASSWORD}@") + QUERY


def with_requests(url, timeout):
    with requests.Session() as session:
        session.trust_env = False
        session.get(with_password(url), headers=HEADERS, timeout=timeout).raise_for_status()


def with_urllib(url, timeout):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url + QUERY, None, HEADERS), None, timeout) as page:
            page.read()
    except urllib.error.HTTPError as error:
        error.close()
        raise


def with_httpx(url, timeout):
    with httpx.Client(trust_env=False, verify=False, follow_redirects=True) as client:
        client.get(with_password(url), headers=HEADERS, timeout=timeout).raise_for_status()


def with_aiohttp(url, timeout):
    async def get():
        limit = aiohttp.ClientTimeout(sock_read=timeout)
        async with (
            aiohttp.ClientSession(timeout=limit, raise_for_status=True) as session,
            session.get(url + QUERY, headers=HEADERS) as response,
        ):
            await response.read()

    asyncio.run(get())


aws = cache(botocore.session.Session)


def with_botocore(url, timeout):
    config = botocore.config.Config(
        read_timeout=timeout, retries={"total_max_attempts": 1}, proxies={}, defaults_mode="legacy"
    )
    client = aws().create_client(
        "s3",
        region_name="us-east-1",
        endpoint_url=url,
        aws_access_key_id="dummy",
        aws_secret_access_key=KEY,
        aws_session_token=TOKEN,
        config=config,
    )
    try:
        client.list_buckets()
    finally:
        client.close()


def model_client(library, cls, url, timeout):
    transport = library.DefaultHttpxClient(trust_env=False, verify=False)
    options = {"max_retries": 0, "timeout": timeout, "default_headers": HEADERS}
    return cls(api_key=KEY, base_url=url, http_client=transport, **options)


def with_openai(url, timeout):
    with model_client(openai, openai.OpenAI, url, timeout) as client:
        list(client.chat.completions.create(model="m", messages=[], stream=True))


def with_anthropic(url, timeout):
    with model_client(anthropic, anthropic.Anthropic, url, timeout) as client:
        list(client.messages.create(model="m", messages=[], max_tokens=1, stream=True))


CLIENTS = {
    "requests": with_requests,
    "urllib": with_urllib,
    "httpx": with_httpx,
    "aiohttp": with_aiohttp,
    "botocore": with_botocore,
    "openai": with_openai,
    "anthropic": with_anthropic,
}
