"""`distill` in English and in Korean, then each student on its tasks, beside the same student undistilled.

DATA holds wikitext2-{valid,test}.txt.gz, korean-reviews.txt.gz, and {sst2,stsb,nsmc,kote}-{train,dev,test}
as .tsv.gz. A task needs its language's run in the same --out.
"""

import json
import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from benchmarks.reporting import chosen_jobs, print_table, read_summary, run_stoker
from stoker.recipes.distill.data.reading import Reader
from stoker.recipes.distill.data.sources import Source

TASKS = {"english": ["stsb", "sst2"], "korean": ["nsmc", "kote"]}
FLAGS = {
    "english": ["--vocabulary", 19_200],
    "korean": ["--teacher", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"],
}
BUDGETS = {"english": "18m", "korean": "18m"}
FINE_TUNING = {
    "sst2": ["--label", "label"],
    "nsmc": ["--label", "label", "--ignore", "id"],
    "kote": ["--label", "labels", "--kind", "several", "--ignore", "id"],
}
STUDENTS = ("distilled", "undistilled")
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
    timed = ["--probe", data / f"{TASKS[language][0]}-dev.tsv.gz", "--budget", BUDGETS[language]]
    measured = run_stoker(*command, *timed, "--out", folder / "distilled", cache=folder / "cache")
    print(measured.output)
    summary = read_summary(folder / "distilled")
    row = [language, f"{summary['metrics']['parameters']:,}", f"{summary['steps']:,}", *measured.cost]
    print_table(["Corpus", "Parameters", "Steps", "Time", "Peak memory"], [row])
    # One step at a rate of 0 saves the student as it starts, with the SVD of the teacher's embeddings.
    run_stoker(*command, "--steps", 1, "--lr", 0, "--out", folder / "undistilled", cache=folder / "cache")


def frozen(task: str, data: Path, students: Path) -> Iterator[list[str]]:
    for student in STUDENTS:
        command = ["evaluate", students / student, data / f"{task}-test.tsv.gz", "--json"]
        scored = json.loads(run_stoker(*command, cache=students / "cache").output)
        yield [task, student, f"{scored['metrics']['probe_spearman']:.3f}"]
    yield [task, "TF-IDF", f"{scored['baselines']['TF-IDF']['probe_spearman']:.3f}"]


def fine_tuned(task: str, data: Path, students: Path, folder: Path) -> Iterator[list[str]]:
    train, val, test = (data / f"{task}-{split}.tsv.gz" for split in ("train", "dev", "test"))
    command = ["train", "decide", train, "--val", val, "--test", test, *FINE_TUNING[task]]
    metric = "macro_f1" if task == "kote" else "accuracy"
    for student in STUDENTS:
        run, encoder = folder / student, students / student / "model"
        done = run_stoker(*command, "--encoder", encoder, "--out", run, cache=folder / "cache")
        print(done.output, file=sys.stderr)
        found = read_summary(run)
        yield [task, student, f"{found['metrics'][metric]:.3f}"]
        yield [task, f"{student}, without n-grams", f"{found['variants']['without n-grams'][metric]:.3f}"]
    for name, scores in read_summary(run)["baselines"].items():
        yield [task, name, f"{scores[metric]:.3f}"]


def main() -> None:
    languages = {job: language for language, tasks in TASKS.items() for job in (language, *tasks)}
    for job, data, folder in chosen_jobs(__doc__, list(languages)):
        students = folder.parent / languages[job]
        if job in TASKS:
            distil(job, data, folder)
        else:
            rows = (
                fine_tuned(job, data, students, folder) if job in FINE_TUNING else frozen(job, data, students)
            )
            print_table(["Task", "Model", "Test score"], list(rows))


if __name__ == "__main__":
    main()
