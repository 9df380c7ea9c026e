"""A MinIO server on the loopback device, and a link to it that can be cut for one run at a time."""

import contextlib
import multiprocessing
import os
import re
import select
import socket
import threading
import time
from typing import Any

import boto3

from tests.support.s3 import KEY, SECRET

BUCKET = "faults"
FORK = multiprocessing.get_context("fork")


def client(port: int) -> Any:
    """Not obstore, whose threads would not survive the forks."""
    return boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=KEY,
        aws_secret_access_key=SECRET,
    )


class Link:
    """It writes a line to `notes` for each object that is asked for, and for each request that it drops."""

    def __init__(self, port: int, notes: int) -> None:
        self._port, self._notes = port, notes
        self._back_at, self._hangs = FORK.RawValue("d"), FORK.RawValue("b")
        with socket.create_server(("127.0.0.1", 0)) as server:
            self.endpoint = f"http://127.0.0.1:{server.getsockname()[1]}"
            self.process = FORK.Process(target=self._serve, args=(server,), daemon=True)
            self.process.start()

    def cut(self, seconds: float, hangs: bool) -> None:
        """Requests and answers are dropped: at once, or once the time is over."""
        self._back_at.value, self._hangs.value = time.monotonic() + seconds, hangs

    @property
    def is_cut(self) -> bool:
        return time.monotonic() < self._back_at.value

    def _serve(self, server: socket.socket) -> None:
        while True:
            threading.Thread(target=self._relay, args=(server.accept()[0],), daemon=True).start()

    def _relay(self, near: socket.socket) -> None:
        with contextlib.suppress(OSError), near, socket.create_connection(("127.0.0.1", self._port)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                if self.is_cut:
                    os.write(self._notes, b"\n@dropped\n")
                    time.sleep(self._hangs.value * max(0, self._back_at.value - time.monotonic()))
                    return
                if asked := re.match(rb"GET /([^ ?]+) HTTP", data):
                    os.write(self._notes, b"\n@read s3://%s\n" % asked[1])
                (far if source is near else near).sendall(data)
