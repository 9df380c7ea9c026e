"""`distill` in English and in Korean, then each student on its tasks; and a Banking77 model's student.

DATA/distill holds wikitext2-{valid,test}.txt.gz, korean-reviews.txt.gz, and
{sst2,stsb,nsmc,kote}-{train,dev,test}.tsv.gz. DATA/decide/banking77 holds train.csv and test.csv. A task
needs its language's run in the same --out. The benchmark needs the extras `onnx` and `peers`.
"""

import csv
import json
import re
import statistics
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers

import stoker
from benchmarks.reporting import chosen_jobs, print_table, read_summary, run_stoker
from stoker.recipes.decide.data.portable import Builder
from stoker.recipes.distill.config import TEACHER, Evaluating
from stoker.recipes.distill.data.reading import Reader
from stoker.recipes.distill.data.sources import Source
from stoker.recipes.distill.evaluation.probe import read_probe

TASKS = {"english": ["stsb", "sst2"], "korean": ["nsmc", "kote"]}
FLAGS = {
    "english": ["--vocabulary", 19_200],
    "korean": ["--teacher", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"],
}
STEPS, TASK_STEPS = 4800, 1800
FINE_TUNING = {
    "sst2": ["--label", "label"],
    "nsmc": ["--label", "label", "--ignore", "id"],
    "kote": ["--label", "labels", "--kind", "several", "--ignore", "id"],
}
# Each source of a corpus, and its weight.
WEIGHTS = {
    "english": {"wikitext2-valid": 1, "wikitext2-test": 1, "sst2-train": 3, "stsb-train": 2},
    "korean": {"korean-reviews": 1, "nsmc-train": 1, "kote-train": 2},
}


def texts_of(data: Path, name: str) -> Iterator[str]:
    [path] = data.glob(f"{name}.*.gz")
    texts = Reader(Source(path, field=("text", "text1", "text2")), None).texts()
    if not name.startswith("wikitext"):
        return texts
    # WikiText comes tokenised. Undo that, drop the headings, and cut it into sentences as the tasks have.
    prose = (
        re.sub(r" @(.)@ ", r"\1", text.replace("<unk>", "")) for text in texts if not text.startswith("=")
    )
    return (sentence for text in prose for sentence in re.split(r"(?<= \.) ", text) if len(sentence) > 20)


def letters(text: str) -> str:
    return re.sub(r"\W", "", unicodedata.normalize("NFKC", text).casefold())


def write_corpus(language: str, data: Path, folder: Path) -> Path:
    """Without any text that is in a dev or test split, whatever its case, spaces and punctuation."""
    splits = [f"{task}-{split}" for task in TASKS[language] for split in ("dev", "test")]
    barred = {letters(text) for name in splits for text in texts_of(data, name)}
    listing = []
    for name, weight in WEIGHTS[language].items():
        texts = dict.fromkeys(text for text in texts_of(data, name) if letters(text) not in barred)
        (folder / f"{name}.txt").write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")
        listing.append(f'[[source]]\npath = "{name}.txt"\nweight = {weight}\n')
    (folder / "corpus.toml").write_text("\n".join(listing))
    return folder / "corpus.toml"


def distil(language: str, data: Path, folder: Path) -> None:
    command = ["train", "distill", write_corpus(language, data, folder), *FLAGS[language]]
    command += ["--steps", STEPS]
    probe = data / f"{TASKS[language][0]}-dev.tsv.gz"
    measured = run_stoker(*command, "--probe", probe, "--out", folder / "student", cache=folder / "cache")
    print(measured.output)
    print_table(["Corpus", "Time", "Peak memory"], [[language, *measured.cost]])


def frozen(task: str, data: Path, student: Path, folder: Path) -> Iterator[list[str]]:
    from model2vec.distill import distill_from_model

    test, cache = data / f"{task}-test.tsv.gz", folder / "cache"
    scored = json.loads(run_stoker("evaluate", student, test, "--json", cache=cache).output)
    yield [task, "student", f"{scored['metrics']['probe_spearman']:.3f}"]
    yield [task, "TF-IDF", f"{scored['baselines']['TF-IDF']['probe_spearman']:.3f}"]
    run_stoker(
        "export", student, "--to", "onnx", "--int8", "--test", test, "--out", folder / "int8", cache=cache
    )
    network, tokenizer = transformers.AutoModel, transformers.AutoTokenizer.from_pretrained(TEACHER)
    width = read_summary(student)["metrics"]["parameters"] // len(tokenizer)
    static = distill_from_model(network.from_pretrained(TEACHER), tokenizer, pca_dims=width)
    # Its score on dev is for comparison with the static vectors in the run's own table.
    for split in ("dev", "test"):
        probe = read_probe(data / f"{task}-{split}.tsv.gz", Evaluating(), 10_000, print)
        score = probe.score(probe.outcomes(np.asarray(static.encode(probe.texts))))
        yield [task, f"model2vec with {static.embedding.size:,} parameters, on {split}", f"{score:.3f}"]


def fine_tuned(task: str, data: Path, student: Path, folder: Path) -> Iterator[list[str]]:
    train, val, test = (data / f"{task}-{split}.tsv.gz" for split in ("train", "dev", "test"))
    command = ["train", "decide", train, "--val", val, "--test", test, *FINE_TUNING[task]]
    done = run_stoker(
        *command, "--encoder", student / "model", "--out", folder / "run", cache=folder / "cache"
    )
    print(done.output, file=sys.stderr)
    found, metric = read_summary(folder / "run"), "macro_f1" if task == "kote" else "accuracy"
    rows = {"student": found["metrics"], "without n-grams": found["variants"]["without n-grams"]}
    return ([task, name, f"{scores[metric]:.3f}"] for name, scores in (rows | found["baselines"]).items())


def banking77(data: Path, folder: Path) -> None:
    train, test, cache = data / "train.csv", data / "test.csv", folder / "cache"
    runs = {name: folder / name for name in ("teacher", "student")}
    run_stoker(
        "train", "decide", train, "--test", test, "--label", "category", "--out", runs["teacher"], cache=cache
    )
    flags = "--teacher", runs["teacher"], "--steps", TASK_STEPS, "--out", runs["student"]
    print(run_stoker("train", "distill", train, *flags, cache=cache).output)
    compare_runs(runs, test, folder)


def compare_runs(runs: dict[str, Path], test: Path, folder: Path) -> None:
    """CPU time from raw text to probabilities, on one thread. All take turns of 20 texts."""
    torch.set_num_threads(1)
    with test.open(newline="", encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)][::15][:200]
    ways = {}
    for name, run in runs.items():
        model = stoker.load(run, "cpu")
        ways[name, "predict, one text"] = lambda turn, model=model: [model.predict([text]) for text in turn]
        ways[name, "predict, 20 texts at once"] = model.predict
        for flags in ([], ["--int8", "--test", test])[: 1 + (name == "student")]:
            out = folder / f"{name}-onnx{len(flags)}"
            run_stoker("export", run, "--to", "onnx", *flags, "--out", out, cache=folder / "cache")
            ways[name, "ONNX, one text" + ", int8" * bool(flags)] = one_by_one(out)
    seconds = {key: [] for key in ways}
    for start in range(0, len(texts), 20):
        for key, answer in ways.items():
            started = time.process_time()
            answer(texts[start : start + 20])
            seconds[key].append((time.process_time() - started) / 20)
    rows = ([*key, f"{1000 * statistics.median(own):.2f}"] for key, own in seconds.items())
    print_table(["Model", "Use", "CPU ms a text"], rows, "cpu")


def one_by_one(export: Path) -> Callable[[list[str]], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    build, session = Builder("model", export), onnxruntime.InferenceSession(export / "model.onnx", options)
    return lambda texts: [session.run(None, build([text])) for text in texts]


def main() -> None:
    languages = {job: language for language, tasks in TASKS.items() for job in (language, *tasks)}
    for job, data, folder in chosen_jobs(__doc__, [*languages, "banking77"]):
        if job == "banking77":
            banking77(data / "decide" / job, folder)
        elif job in TASKS:
            distil(job, data / "distill", folder)
        else:
            student = folder.parent / languages[job] / "student"
            rows = (fine_tuned if job in FINE_TUNING else frozen)(job, data / "distill", student, folder)
            print_table(["Task", "Model", "Test score"], list(rows))


if __name__ == "__main__":
    main()
