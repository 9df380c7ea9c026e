"""`music` on POP909, then a squared-error head on the same VAE, and what each option of the VAE gives.

DATA holds pop909_aligned.tar.xz and pop909_songs.csv. The job mse needs the run of pop in the same --out.
"""

import statistics
import sys
import time
from pathlib import Path

import stoker
from benchmarks.reporting import chosen_jobs, print_table, read_summary, run_stoker

OPTIONS = {
    "default": [],
    "with σReparam": ["--sigma-reparam"],
    "without infilling": ["--epochs", 0, 12.2, 2, 1],
    "with warm restarts": ["--restarts"],
}
# Two periods of restarts, with next to nothing for the Mamba.
OPTION_FLAGS = ["--steps", 3600, "--batch-size", 48, "--width", 96, "--epochs", 0.5, 12, 2, 1]


def train(data: Path, run: Path, *flags: object) -> list[str]:
    command = ["train", "music", data / "pop909_aligned.tar.xz", "--songs", data / "pop909_songs.csv"]
    measured = run_stoker(*command, *flags, "--out", run, cache=run.parent / "cache")
    print(measured.output, file=sys.stderr)
    return measured.cost


def generation_seconds(run: Path) -> float:
    model, seconds = stoker.load(run), []
    for seed in range(3):
        started = time.perf_counter()
        model.generate(bars=128, seed=seed)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def options(data: Path, folder: Path) -> None:
    table = []
    for number, (name, flags) in enumerate(OPTIONS.items()):
        train(data, folder / str(number), *OPTION_FLAGS, *flags)
        stages = read_summary(folder / str(number))["stages"][:-1]
        scores = ", ".join(f"{key} {value:.4f}" for key, value in stages[-1]["metrics"].items())
        table.append([name, scores, f"{sum(stage['seconds'] for stage in stages):.0f}"])
    print_table(["VAE", "On validation", "Seconds"], table)


def main() -> None:
    for job, data, folder in chosen_jobs(__doc__, ["pop", "mse", "options"]):
        if job == "options":
            options(data, folder)
            continue
        flags: list[object] = ["--budget", "44m"]
        if job == "mse":
            first = folder.parent / "pop" / "run"
            steps = read_summary(first)["stages"][-1]["steps"]
            flags = ["--init", first, "--freeze-vae", "--head", "mse", "--steps", steps]
        cost = train(data, folder / "run", *flags)
        row = [job, *cost, f"{generation_seconds(folder / 'run'):.1f}"]
        print_table(["Run", "Time", "Peak memory", "Seconds for 128 bars"], [row])


if __name__ == "__main__":
    main()
