"""Small shards of every kind, and a run on them with all that makes resuming hard."""

import gzip
import io
import json
import tarfile

import pyarrow
import pyarrow.parquet
import torch

import stoker
from stoker import Optim, Runtime, Shards, Stage, Task
from stoker.runs.buckets import Bucket
from support import toy

KINDS = ["jsonl", "jsonl.gz", "jsonl.zst", "parquet", "tar", "tar.gz"]
WINDOW_MB = 0.0625  # blocks of 256 bytes


def records(numbers):
    return [{"index": n, "ids": [1 + n * k % 11 for k in range(1, 2 + n % 7)], "noise": 0.0} for n in numbers]


def tar_of(members):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for name, content in members:
            (info := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return data.getvalue()


def write(path, rows, group_rows=40):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        table = pyarrow.Table.from_pylist(rows)
        return pyarrow.parquet.write_table(table, path, group_rows, compression="none")
    if ".tar" in path.suffixes:
        data = tar_of((f"{row['index']}.json", json.dumps(row).encode()) for row in rows)
    else:
        data = "".join(json.dumps(row) + "\n" for row in rows).encode()
    packers = {".gz": gzip.compress, ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True)}
    return path.write_bytes(packers.get(path.suffix, bytes)(data))


def corpus(folder, kinds=KINDS, rows=100):
    """A shard of each kind, with the rows numbered through."""
    for number, kind in enumerate(kinds):
        write(folder / f"{number:02}.{kind}", records(range(number * rows, (number + 1) * rows)))
    return f"{folder}/*"


def upload(folder, url):
    for path in folder.iterdir():
        Bucket(url).upload(path.name, path)
    return f"{url}/*"


def record(row):
    return row.get("json", row)


def augment(row):
    return toy.drop_a_token(record(row))


def collate(rows):
    return toy.collate([record(row) for row in rows])


def length(row):
    return len(record(row)["ids"])


def task(pattern, val=None, loss=toy.loss, **changes):
    rows, held = (given and Shards(given, lanes=4, window_mb=WINDOW_MB) for given in (pattern, val))
    return Task(rows, loss, held, **{"collate": collate, "augment": augment, "length": length} | changes)


def fit(tasks, out, steps=12, batch_size=24, mended_rows=False, dropout=0.2, **runtime):
    torch.manual_seed(0)
    model = toy.Net(dropout=dropout, buffers=False)
    stage = Stage("main", tasks, steps, batch_size, Optim(lr=0.02), eval_every=steps)
    runtime = Runtime(**{"device": "cpu", "precision": "fp32"} | runtime)
    stoker.fit(model, stage, out, runtime=runtime, mended_rows=mended_rows)
    return model


def noting(seen):
    """A loss that notes the rows that it trains on."""

    def loss(model, batch):
        seen.extend(batch[2] * model.training)
        return toy.loss(model, batch)

    return loss
