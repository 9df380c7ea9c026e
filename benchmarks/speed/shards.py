"""Shards: memory, the time of a resume, rows a second beside `datasets` streaming, and the final loss.

`scale` writes 10 GB at a time under --folder, and removes it. It needs Linux.
"""

import argparse
import concurrent.futures
import contextlib
import gzip
import io
import itertools
import json
import multiprocessing
import os
import re
import statistics
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
import torch.nn.functional as F

import stoker
from benchmarks.reporting import print_table, spread
from stoker import Mean, Optim, Runtime, Shards, Stage, Task
from stoker.engine.data.batches import Assembler, Batches
from stoker.engine.data.micro_batches import Limits
from stoker.engine.data.sampler import StepSampler

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
BATCH = 64
SHUFFLE_BUFFER = 10_000


def texts(count: int, characters: int) -> list[str]:
    """Of random words with Zipf's frequencies, which compress about as prose does."""
    chance = np.random.default_rng(0)
    words = ["".join(map(chr, chance.integers(97, 123, size))) for size in chance.integers(2, 10, 30_000)]
    drawn = (len(words) ** chance.random(count * characters // 5)).astype(int)
    whole = " ".join(words[number] for number in drawn)
    return [whole[start : start + characters] for start in range(0, count * characters, characters)]


def write(path: Path, rows: list[dict[str, Any]]) -> None:
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)  # one row group
    elif path.suffix == ".tar":
        with tarfile.open(path, "w") as tar:
            for row in rows:
                (info := tarfile.TarInfo(f"{row['id']}.txt")).size = len(data := row["text"].encode())
                tar.addfile(info, io.BytesIO(data))
    else:
        data = "".join(json.dumps(row) + "\n" for row in rows).encode()
        path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)


@contextlib.contextmanager
def empty_cache(folder: Path) -> Iterator[None]:
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        os.environ["STOKER_CACHE"] = cache
        yield


@contextlib.contextmanager
def batches_of(shards: Shards) -> Iterator[tuple[Callable[[int], list[Any]], int]]:
    """The engine's own way from a step to its rows, and the steps of an epoch."""
    tasks = {"": Task(shards, print, collate=list)}
    sampler = StepSampler(tasks, BATCH, seed=0)
    with contextlib.closing(Batches(Assembler(tasks, sampler, 0, 0, 1), BATCH, workers=0)) as batches:
        yield lambda step: batches.at(step, Limits(BATCH, 1)).micro_batches[0].batch, sampler.steps_an_epoch


def clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def both(seconds: np.ndarray) -> str:
    return f"{seconds[0]:.2f} ({seconds[1]:.2f})"


def peak_of_reading(pattern: str, rows: int) -> tuple[dict[str, Any], np.ndarray, int]:
    """The run's record of the shards, the time to index them, and the process's peak memory in bytes."""
    started = clocks()
    record = (shards := Shards(pattern)).describe({})
    indexing = clocks() - started
    with batches_of(shards) as (rows_at, _):
        for step in range(rows // BATCH):
            rows_at(step)
    # Not ru_maxrss, which a new process inherits from its parent.
    [peak_kb] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return record, indexing, int(peak_kb) * 1024


def first_batch(pattern: str, record: dict[str, Any], fraction: float) -> np.ndarray:
    """On a machine that has the run's record and an empty cache."""
    started = clocks()
    (shards := Shards(pattern)).describe(record)
    with batches_of(shards) as (rows_at, steps):
        rows_at(int(fraction * steps))
        seconds = clocks() - started
    time.sleep(1)  # until the threads that fetch ahead have ended
    return seconds


def scale(folder: Path, kinds: Sequence[str] = ("jsonl", "jsonl.gz", "parquet")) -> None:
    """Shards of 100 MB each, with rows of 2 kB."""
    table = pyarrow.table({"text": (own := texts(5000, 2000)) * 10})
    lines = "".join(json.dumps({"text": text}) + "\n" for text in own).encode()
    packed, results = gzip.compress(lines), []
    writers = {  # a first row of its own keeps the cache from taking one shard for another
        "jsonl": lambda path: path.write_bytes(json.dumps({"text": path.name}).encode() + b"\n" + lines * 10),
        "jsonl.gz": lambda path: path.write_bytes(
            gzip.compress(json.dumps({"text": path.name}).encode() + b"\n") + packed * 10
        ),
        "parquet": lambda path: pyarrow.parquet.write_table(
            table.replace_schema_metadata({"name": path.name}), path, use_dictionary=False, compression="none"
        ),
    }
    for kind in kinds:
        with tempfile.TemporaryDirectory(dir=folder) as data:
            for first, count in ((0, 10), (10, 100)):
                for number in range(first, count):
                    writers[kind](Path(data, f"{number:03}.{kind}"))
                spawning = multiprocessing.get_context("spawn")
                with empty_cache(folder), concurrent.futures.ProcessPoolExecutor(1, spawning) as process:
                    record, indexing, peak = process.submit(peak_of_reading, f"{data}/*", 150_000).result()
                results.append([kind, f"{count // 10} GB", both(indexing), f"{peak / 1e6:.0f}"])
                results[-1].append(f"{len(json.dumps(record)) / 1e3:.0f}")
                times: dict[float, list[np.ndarray]] = {0.0: [], 0.9: []}
                for fraction in times:
                    with empty_cache(folder):
                        times[fraction].append(first_batch(f"{data}/*", record, fraction))
                results[-1] += [both(np.mean(each, axis=0)) for each in times.values()]
    header = [
        "Format",
        "Size",
        "Index, s",
        "Peak memory, MB",
        "In run.json, kB",
        "First batch, s",
        "At 90%, s",
    ]
    print_table(header, results, "cpu")


def streaming(kind: str, files: list[str]) -> Any:
    import datasets

    builder = {"parquet": "parquet", "tar": "webdataset"}.get(kind, "json")
    rows = datasets.load_dataset(builder, data_files=files, split="train", streaming=True)
    return rows.shuffle(seed=0, buffer_size=SHUFFLE_BUFFER)


def ids_of(rows: Any) -> list[int]:
    return [int(row.get("__key__") or row["id"]) for row in rows]


def lost_and_repeated(ids: list[int], count: int) -> str:
    return f"{count - len(set(ids)):,}, {sum(n > 1 for n in Counter(ids).values()):,}"


def epoch_of_stoker(shards: Shards, part: slice = slice(None)) -> list[int]:
    with batches_of(shards) as (rows_at, steps):
        return [number for step in range(steps)[part] for number in ids_of(rows_at(step))]


def rates(kind: str, files: list[str], rows: int) -> list[str]:
    """Rows a second in one shuffled epoch, by the clock and then by CPU time."""
    next(iter(stream := streaming(kind, files)))  # its imports
    shards, seconds = Shards(files), []
    for work in (
        lambda: len(shards),
        lambda: len(epoch_of_stoker(shards)),
        lambda: len(ids_of(stream)),
        lambda: sum(len(next(iter(batch.values()))) for batch in stream.iter(BATCH)),
    ):
        started = clocks()
        assert work() == rows
        seconds.append(clocks() - started)
    seconds[0] += seconds[1]
    return ["{:,.0f} ({:,.0f})".format(*rows / own) for own in seconds]


def resumed_halfway(kind: str, files: list[str], rows: int) -> list[str]:
    half, stream = rows // BATCH // 2, streaming(kind, files)
    ours = epoch_of_stoker(Shards(files), slice(half)) + epoch_of_stoker(Shards(files), slice(half, None))
    before = ids_of(itertools.islice(stream, half * BATCH))
    (resumed := streaming(kind, files)).load_state_dict(stream.state_dict())
    return [lost_and_repeated(ids, rows) for ids in (ours, before + ids_of(resumed))]


def speed(folder: Path) -> None:
    """In one process, from an empty cache."""
    speeds, resumes = [], []
    for characters, count in ((100, 160_000), (2000, 80_000)):
        own = texts(4000, characters)
        for kind in ("jsonl", "jsonl.gz", "parquet", "tar"):
            rows = count // 10 if kind == "tar" else count
            with tempfile.TemporaryDirectory(dir=folder) as data, empty_cache(folder):
                files = [f"{data}/{number:02}.{kind}" for number in range(16)]
                for file, part in zip(files, np.split(np.arange(rows), 16), strict=True):
                    write(Path(file), [{"id": n, "text": own[n % len(own)]} for n in part.tolist()])
                speeds.append([kind, characters, *rates(kind, files, rows)])
                if characters == 100 and kind in ("jsonl", "parquet"):
                    resumes.append([kind, f"{rows:,}", *resumed_halfway(kind, files, rows)])
    entries = ["Stoker with indexing", "Stoker", "datasets, rows", "datasets, batches of columns"]
    print_table(["Format", "Characters a row", *entries], speeds, "cpu")
    print_table(["Format", "Rows", "Stoker lost, repeated", "datasets lost, repeated"], resumes, "cpu")


def final_loss(rows: Any, points: torch.Tensor, labels: int, held: Any, seed: int, folder: Path) -> float:
    """One epoch, with no guard to end a badly mixed run. A row is its number and its label."""

    def loss(model: Any, batch: Any) -> Mean:
        numbers, answers = batch
        return Mean(F.cross_entropy(model(points[numbers]), answers, reduction="sum"), len(answers))

    def collate(rows: list[dict[str, int]]) -> Any:
        return torch.tensor([row["id"] for row in rows]), torch.tensor([row["label"] for row in rows])

    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, labels))
    task = Task(rows, loss, collate=collate if isinstance(rows, Shards) else None)
    with tempfile.TemporaryDirectory(dir=folder) as out, torch.no_grad():
        stage = Stage("main", task, None, 256, Optim(lr=3e-3), epochs=1, guard=None)
        stoker.fit(model, stage, out, seed=seed, runtime=Runtime("cpu", precision="fp32"))
        return loss(model, held).value


def mixing(folder: Path) -> None:
    """Points around one centre a label, in 100 files sorted by label. The window is scaled down with them."""
    count, results = 500_000, []
    for labels, cases in (
        (100, [("jsonl", 10), ("jsonl.gz", 10), ("jsonl.gz", 40)]),
        (10, [("jsonl.gz", 40)]),
    ):
        torch.manual_seed(0)
        answers = torch.cat([torch.arange(count) * labels // count, torch.arange(50_000) % labels])
        points = 0.8 * torch.randn(labels, 16)[answers] + torch.randn(len(answers), 16)
        numbers = torch.arange(len(answers))
        held, shuffled = (numbers[count:], answers[count:]), (numbers[:count], answers[:count])
        dataset = torch.utils.data.TensorDataset(*shuffled)
        full = [final_loss(dataset, points, labels, held, seed, folder) for seed in range(3)]
        for kind, gigabytes in cases:
            window_mb = 28 * count / 2**20 / (8 * gigabytes)  # as 128 MB are of that size
            with tempfile.TemporaryDirectory(dir=folder) as data, empty_cache(folder):
                for number, part in enumerate(np.split(np.arange(count), 100)):
                    rows = [{"id": n, "label": n * labels // count} for n in part.tolist()]
                    write(Path(data, f"{number:02}.{kind}"), rows)
                shards = Shards(f"{data}/*", window_mb=window_mb)
                ours = [final_loss(shards, points, labels, held, seed, folder) for seed in range(3)]
            excess = statistics.mean(ours) / statistics.mean(full) - 1
            results.append(
                [labels, kind, f"{gigabytes} GB", spread(full, ".4f"), spread(ours, ".4f"), f"{excess:+.2%}"]
            )
    print_table(["Labels", "Format", "Scaled from", "Full shuffle", "Shards", "Difference"], results, "cpu")


def main() -> None:
    parts = {part.__name__: part for part in (scale, speed, mixing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in [arguments.only] if arguments.only else parts:
        parts[name](arguments.folder)


if __name__ == "__main__":
    main()
