"""One row on one thread: a `decide` model from raw text to probabilities, against plain transformers."""

import argparse
import csv
import statistics
import time
from pathlib import Path

import torch
import transformers

import stoker
from benchmarks.reporting import print_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a decide run on texts")
    parser.add_argument("texts", type=Path, help="a CSV file with a column called text")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with arguments.texts.open(newline="", encoding="utf-8") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    ours, folder = stoker.load(arguments.run, device="cpu"), arguments.run / "model" / "encoder"
    config = transformers.AutoConfig.from_pretrained(folder, num_labels=len(ours.choices))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    plain = transformers.AutoModelForSequenceClassification.from_config(config).eval()

    @torch.inference_mode()
    def with_transformers(text: str) -> object:
        return plain(**tokenizer(text, return_tensors="pt")).logits.softmax(dim=1).tolist()

    entries = {"Stoker": lambda text: ours.predict([text]), "Plain transformers": with_transformers}
    times = {name: [] for name in entries}
    for text in texts[:: len(texts) // 300 or 1]:
        for name, answer in entries.items():
            started = time.perf_counter()
            answer(text)
            times[name].append(1000 * (time.perf_counter() - started))
    deciles = {name: statistics.quantiles(each, n=10) for name, each in times.items()}
    rows = ([name, f"{q[4]:.1f} ({q[0]:.1f} to {q[8]:.1f})"] for name, q in deciles.items())
    print_table(["", "Milliseconds: median (10th to 90th percentile)"], rows, "cpu")


if __name__ == "__main__":
    main()
