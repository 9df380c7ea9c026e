"""`tag` on the links of blog posts and on WNUT-17, beside its dictionary.

DATA holds articles.tar.gz, with articles/{train,valid,test}, and wnut17-{train,dev,test}.conll.
"""

import sys
import tarfile
from pathlib import Path

from benchmarks.reporting import chosen_jobs, print_table, read_summary, run_stoker

FLAGS = {
    "links": ["--eval-every", "550"],
    "wnut17": ["--epochs", "4", "--encoder", "FacebookAI/roberta-base"],
    "wnut17-modernbert": ["--epochs", "4", "--encoder", "answerdotai/ModernBERT-base"],
}


def splits(name: str, data: Path, folder: Path) -> list[Path]:
    if name.startswith("wnut17"):
        return [data / f"wnut17-{split}.conll" for split in ("train", "dev", "test")]
    with tarfile.open(data / "articles.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return [folder / "articles" / split for split in ("train", "valid", "test")]


def main() -> None:
    table, targets = [], []
    for name, data, folder in chosen_jobs(__doc__, list(FLAGS)):
        train, val, test = splits(name, data, folder)
        command = ["train", "tag", train, "--val", val, "--test", test, *FLAGS[name], "--out", folder / "run"]
        measured = run_stoker(*command, cache=folder / "cache")
        print(measured.output, file=sys.stderr)
        summary = read_summary(folder / "run")
        for model, scores in {
            "Stoker": summary["metrics"],
            **summary["variants"],
            **summary["baselines"],
        }.items():
            figures = [
                f"{scores[key]:.3f}" for key in ("token_f1", "span_precision", "span_recall", "span_f1")
            ]
            table.append([name, model, *figures, *(measured.cost if model == "Stoker" else ["", ""])])
        for model, scores in summary["tables"].get("first target", {}).items():
            known, applied = (
                f"{scores[f'right_if_{key}']:.1%} of {scores[key]}" for key in ("known", "applied")
            )
            targets.append([model, known, applied])
    header = ["Data", "Model", "Token F1", "Span precision", "Span recall", "Span F1", "Time", "Peak memory"]
    print_table(header, table)
    if targets:
        print_table(["First target", "Right, if the address is known", "Right, if --apply takes it"], targets)


if __name__ == "__main__":
    main()
