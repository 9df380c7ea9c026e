"""Shards: memory, the time of a resume, rows a second beside `datasets` streaming, and the final loss.

`scale` writes 10 GB at a time under --folder, and removes it.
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
import resource
import statistics
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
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
    return record, indexing, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def first_batch(pattern: str, record: dict[str, Any], fraction: float) -> np.ndarray:
    """On a machine that has the run's record and an empty cache."""
    started = clocks()
    (shards := Shards(pattern)).describe(record)
    with batches_of(shards) as (rows_at, steps):
        rows_at(int(fraction * steps))
        seconds = clocks() - started
    time.sleep(1)  # until the threads that fetch ahead have ended
    return seconds


def scale(folder: Path) -> None:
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
    for kind, write_shard in writers.items():
        with tempfile.TemporaryDirectory(dir=folder) as data:
            for first, count in ((0, 10), (10, 100)):
                for number in range(first, count):
                    write_shard(Path(data, f"{number:03}.{kind}"))
                spawning = multiprocessing.get_context("spawn")
                with empty_cache(folder), concurrent.futures.ProcessPoolExecutor(1, spawning) as process:
                    record, indexing, peak = process.submit(peak_of_reading, f"{data}/*", 200_000).result()
                results.append([kind, f"{count // 10} GB", both(indexing), f"{peak / 1e6:.0f}"])
                results[-1].append(f"{len(json.dumps(record)) / 1e3:.0f}")
                times: dict[float, list[np.ndarray]] = {0.0: [], 0.9: []}
                for fraction in [*times] * (3 if count == 100 else 1):
                    with empty_cache(folder):
                        times[fraction].append(first_batch(f"{data}/*", record, fraction))
                results[-1] += [both(np.median(each, axis=0)) for each in times.values()]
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


def epoch_of_stoker(pattern: str, part: slice = slice(None)) -> list[int]:
    with batches_of(Shards(pattern)) as (rows_at, steps):
        return [number for step in range(steps)[part] for number in ids_of(rows_at(step))]


def speed(folder: Path) -> None:
    """One shuffled epoch in one process, from an empty cache, so with the index. Then a resume halfway."""
    results = []
    for characters, count in ((100, 320_000), (2000, 128_000)):
        own = texts(8000, characters)
        for kind in ("jsonl", "jsonl.gz", "parquet", "tar"):
            rows = count // 8 if kind == "tar" else count
            with tempfile.TemporaryDirectory(dir=folder) as data:
                files, pattern = [f"{data}/{number:02}.{kind}" for number in range(16)], f"{data}/*"
                for file, part in zip(files, np.split(np.arange(rows), 16), strict=True):
                    write(Path(file), [{"id": n, "text": own[n % len(own)]} for n in part.tolist()])
                stream = streaming(kind, files)
                next(iter(stream))  # its imports
                entries = {
                    "stoker": lambda: len(epoch_of_stoker(pattern)),  # noqa: B023
                    "rows": lambda: len(ids_of(stream)),  # noqa: B023
                    "batches": lambda: sum(len(next(iter(b.values()))) for b in stream.iter(BATCH)),  # noqa: B023
                }
                rates = {}
                for name, epoch in entries.items():
                    with empty_cache(folder):
                        started = clocks()
                        assert epoch() == rows
                        rates[name] = rows / (clocks() - started)
                theirs, half = np.maximum(rates["rows"], rates["batches"]), rows // BATCH // 2
                results.append([kind, characters])
                results[-1] += [f"{r[0]:,.0f} ({r[1]:,.0f})" for r in (rates["stoker"], theirs)]
                results[-1].append(f"{rates['stoker'][1] / theirs[1]:.1f}×")
                with empty_cache(folder):
                    ours = epoch_of_stoker(pattern, slice(half)) + epoch_of_stoker(pattern, slice(half, None))
                before = ids_of(itertools.islice(stream, half * BATCH))
                (resumed := streaming(kind, files)).load_state_dict(stream.state_dict())
                results[-1] += [lost_and_repeated(ids, rows) for ids in (ours, before + ids_of(resumed))]
    header = ["Format", "Characters a row", "Stoker", "datasets", "Ratio, by CPU time"]
    print_table([*header, "Stoker lost, repeated", "datasets lost, repeated"], results, "cpu")


def final_loss(rows: Any, points: torch.Tensor, labels: int, held: Any, seed: int, folder: Path) -> float:
    """One epoch with the engine's defaults. A row is its number and its label."""

    def loss(model: Any, batch: Any) -> Mean:
        numbers, answers = batch
        return Mean(F.cross_entropy(model(points[numbers]), answers, reduction="sum"), len(answers))

    def collate(rows: list[dict[str, int]]) -> Any:
        return torch.tensor([row["id"] for row in rows]), torch.tensor([row["label"] for row in rows])

    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, labels))
    task = Task(rows, loss, collate=collate if isinstance(rows, Shards) else None)
    with tempfile.TemporaryDirectory(dir=folder) as out, torch.no_grad():
        stage = Stage("main", task, None, 256, Optim(lr=3e-3), epochs=1)
        stoker.fit(model, stage, out, seed=seed, runtime=Runtime("cpu", precision="fp32"))
        return loss(model, held).value


def mixing(folder: Path) -> None:
    """Points around one centre a label, in 100 files sorted by label. The window is scaled down with them."""
    count, results = 500_000, []
    for labels in (10, 100):
        torch.manual_seed(0)
        answers = torch.cat([torch.arange(count) * labels // count, torch.arange(50_000) % labels])
        points = 0.8 * torch.randn(labels, 16)[answers] + torch.randn(len(answers), 16)
        numbers = torch.arange(len(answers))
        held, shuffled = (numbers[count:], answers[count:]), (numbers[:count], answers[:count])
        dataset = torch.utils.data.TensorDataset(*shuffled)
        full = [final_loss(dataset, points, labels, held, seed, folder) for seed in range(3)]
        for kind in ("jsonl", "jsonl.gz"):
            with tempfile.TemporaryDirectory(dir=folder) as data, empty_cache(folder):
                for number, part in enumerate(np.split(np.arange(count), 100)):
                    rows = [{"id": n, "label": n * labels // count} for n in part.tolist()]
                    write(Path(data, f"{number:02}.{kind}"), rows)
                shards = Shards(f"{data}/*", window_mb=28 * count / 2**20 / 80)  # as 128 MB are of 10 GB
                ours = [final_loss(shards, points, labels, held, seed, folder) for seed in range(3)]
            excess = statistics.mean(ours) / statistics.mean(full) - 1
            results.append([labels, kind, spread(full, ".4f"), spread(ours, ".4f"), f"{excess:+.2%}"])
    print_table(["Labels", "Format", "Full shuffle", "Shards", "Difference"], results, "cpu")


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
