"""`music` on POP909, and then a squared-error head on the same VAE.

DATA holds pop909_aligned.tar.xz and pop909_songs.csv. The job mse needs the run of pop in the same --out.
"""

import statistics
import sys
import time
from pathlib import Path

import stoker
from benchmarks.reporting import chosen_jobs, print_table, read_summary, run_stoker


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


def main() -> None:
    for job, data, folder in chosen_jobs(__doc__, ["pop", "mse"]):
        # As the defaults divide a budget of 40 minutes on two cores with bf16.
        flags: list[object] = ["--steps", 5400, "--epochs", 0.95, 9.1, 1.52, 4.41]
        if job == "mse":
            first = folder.parent / "pop" / "run"
            steps = read_summary(first)["stages"][-1]["steps"]
            flags = ["--init", first, "--freeze-vae", "--head", "mse", "--steps", steps]
        cost = train(data, folder / "run", *flags)
        row = [job, *cost, f"{generation_seconds(folder / 'run'):.1f}"]
        print_table(["Run", "Time", "Peak memory", "Seconds for 128 bars"], [row])


if __name__ == "__main__":
    main()
