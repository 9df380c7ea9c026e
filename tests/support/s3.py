"""An S3 server on the loopback device, one for each test process, which a test can watch and break.

    def test_it(s3):                        # the fixture sets the endpoint and dummy credentials
        Bucket(f"{s3.url}/corpus").write("a.txt", b"...")      # s3.url is a new, empty bucket

It is moto. With STOKER_TEST_MINIO set to MinIO's program, the requests go on to a real server instead.
"""

import atexit
import contextlib
import functools
import http.client
import itertools
import logging
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass

KEY, SECRET = "dummy-key", "dummy-secret-that-must-not-be-stored"
MINIO = os.environ.get("STOKER_TEST_MINIO")


@dataclass(frozen=True)
class Request:
    method: str
    key: str  # without the bucket's name
    query: str
    sent: int  # bytes
    received: int = 0


class Server:
    """`before(request)` and `after(request)` may wait, or return a status to answer with instead."""

    def __init__(self):
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._backend = Minio() if MINIO else _Moto()
        self._numbers = itertools.count()
        self._http = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._http.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_METADATA_ENDPOINT": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }
        self.reset()
        threading.Thread(target=self._http.serve_forever, daemon=True).start()

    def reset(self):
        self.requests, self.before, self.after, self._down = [], None, None, False

    def new_bucket(self):
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        name = f"bucket-{next(self._numbers)}"
        request = AWSRequest("PUT", f"{self.endpoint}/{name}")
        S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(request)
        assert _forward(self._http.port, "PUT", f"/{name}", dict(request.headers), b"")[0] == 200
        self.url = f"s3://{name}"
        self.reset()

    @contextlib.contextmanager
    def down(self):
        """Every request fails. A real server is killed, and then started again."""
        self._down = True
        self._backend.stop()
        try:
            yield
        finally:
            self._backend.start()
            self._down = False

    def _serve(self, environ, start_response):
        from werkzeug.wrappers import Request as Incoming
        from werkzeug.wrappers import Response

        incoming = Incoming(environ)
        body, key = incoming.get_data(), incoming.path[1:].partition("/")[2]
        request = Request(incoming.method, key, environ["QUERY_STRING"], len(body))
        status = 503 if self._down else self.before and self.before(request)
        if not status:
            status, headers, data = self._backend.answer(incoming, body)
            self.requests.append(Request(request.method, key, request.query, len(body), len(data)))
            if not (instead := self.after and self.after(request)):
                start_response(f"{status} {http.client.responses[status]}", headers)
                return [data]
            status = instead
        return Response(status=status)(environ, start_response)


class _Moto:
    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app

        self._client = create_backend_app("s3").test_client()
        self._lock = threading.Lock()  # moto's conditional writes are not atomic

    def answer(self, incoming, body):
        if f"Credential={KEY}/" not in incoming.headers.get("Authorization", ""):
            return 403, [], b"<Error><Code>InvalidAccessKeyId</Code></Error>"
        headers = {**incoming.headers, "Host": "localhost"}
        with self._lock:
            answer = self._client.open(
                incoming.environ["RAW_URI"], method=incoming.method, headers=headers, data=body
            )
        return answer.status_code, list(answer.headers), answer.data

    def start(self):
        pass

    stop = start


class Minio:
    def __init__(self):
        self._folder = tempfile.mkdtemp(prefix="minio-")
        atexit.register(shutil.rmtree, self._folder, ignore_errors=True)
        atexit.register(self.stop)
        self.start()

    def start(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        self._process = subprocess.Popen(
            [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", f"{self._folder}/data"],
            env={"HOME": self._folder, "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, **quiet},
            stdout=subprocess.DEVNULL,
        )
        while self._process.poll() is None:
            with contextlib.suppress(OSError):
                if _forward(self.port, "GET", "/minio/health/cluster", {}, b"")[0] == 200:
                    return
            time.sleep(0.1)
        raise RuntimeError(f"{MINIO} did not start")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def answer(self, incoming, body):
        try:
            return _forward(self.port, incoming.method, incoming.environ["RAW_URI"], incoming.headers, body)
        except (OSError, http.client.HTTPException):
            return 502, [], b""


def _forward(port, method, target, headers, body):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, target, body or None, dict(headers))
        answer = connection.getresponse()
        kept = [pair for pair in answer.getheaders() if pair[0].lower() != "transfer-encoding"]
        return answer.status, kept, answer.read()


@functools.cache
def server():
    return Server()


def use(monkeypatch):
    """The process's server with a new bucket, and an environment that leads nowhere else."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in server().environment.items():
        monkeypatch.setenv(name, value)
    server().reset()
    server().new_bucket()
    return server()
