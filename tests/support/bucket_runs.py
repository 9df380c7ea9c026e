"""Machines that share only a bucket, and looking into a run there without Stoker's own reader."""

import json
import os
import time

from stoker.runs.buckets import Bucket
from stoker.runs.mirror.local import LocalCopy


def environment(s3):
    """For a `Process`, which does not inherit it."""
    return s3.environment | {name: value for name, value in os.environ.items() if name.startswith("STOKER_")}


def local(url):
    return LocalCopy.of(Bucket(url)).folder.path


def head(url):
    return json.loads(Bucket(url).read("head.json"))


def objects(url):
    """Each key with its ETag."""
    return {listed.key: listed.etag for listed in Bucket(url).list()}


def newest(url):
    return max(head(url)["contents"]["checkpoints"])


def key_of(url, path):
    return head(url)["contents"]["files"][path]["key"]


def flip_a_bit(url, key):
    data = bytearray(Bucket(url).read(key))
    data[len(data) * 3 // 5] ^= 1
    Bucket(url).write(key, bytes(data))


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def at_step(step, action):
    """An `on_event` that does it once."""
    done = []

    def on_event(event):
        if event["event"] == "train" and event["step"] == step and not done:
            done.append(step)
            action()

    return on_event


def saved_steps(url):
    return max((saved["steps"] for saved in head(url)["contents"]["checkpoints"].values()), default=-1)
