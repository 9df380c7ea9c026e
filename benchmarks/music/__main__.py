"""`music` on POP909 and on Bach's chorales, beside its prior over latents and a transformer over REMI tokens.

DATA holds pop909_aligned.tar.xz and pop909_songs.csv. A job needs those before it in the same --out, except
`rival` and `chorales`, which need none. The benchmark needs the extras `dev` and `chorales`.
"""

import sys
import time
from pathlib import Path

import torch

import stoker
from benchmarks.music import rival, scores
from benchmarks.reporting import chosen_jobs, print_table, run_stoker
from stoker.kit.lineage import Lineage
from stoker.recipes.music.config import Config
from stoker.recipes.music.data.splits import Splits, prepare

PRIOR_STEPS, RIVAL_STEPS = 1456, 6600


def train(run: Path, *arguments: object) -> None:
    measured = run_stoker("train", "music", *arguments, "--out", run, cache=run.parent / "cache")
    print(measured.output, file=sys.stderr)
    print_table(["Run", "Time", "Peak memory"], [[run, *measured.cost]])


def chorales(folder: Path) -> None:
    from stoker.recipes.music.demo import write_chorales

    (songs := folder / "songs").mkdir()
    write_chorales(songs)
    train(folder / "notes", songs)
    train(folder / "flow", songs, "--init", folder / "notes", "--freeze-vae", "--head", "flow")


def main() -> None:
    jobs = ["flow", "leaps", "notes", "rival", "songs", "tools", "chorales"]
    for job, data, folder in chosen_jobs(__doc__, jobs):
        archive, table = data / "pop909_aligned.tar.xz", data / "pop909_songs.csv"
        runs, pop = {name: folder.parent / name / "run" for name in jobs}, [archive, "--songs", table]
        splits: Splits = prepare(archive, Config(songs=table), Lineage())[0]
        if job == "flow":
            train(runs[job], *pop, "--head", "flow", "--steps", 5400, "--epochs", 0.95, 9.1, 1.52, 4.41)
        elif job == "leaps":
            scores.leaps(stoker.load(runs["flow"]), splits["val"])
        elif job == "notes":
            train(runs[job], *pop, "--init", runs["flow"], "--freeze-vae", "--steps", PRIOR_STEPS)
        elif job == "rival":
            started, (songs, val) = time.monotonic(), ([p.song for p in splits[s]] for s in ("train", "val"))
            rival.train(songs, val, RIVAL_STEPS, runs[job])
            print_table(["Run", "Minutes"], [[job, f"{(time.monotonic() - started) / 60:.0f}"]])
        elif job == "songs":
            (transformer := rival.Transformer()).load_state_dict(stoker.read_weights(runs["rival"]))
            models = {name: stoker.load(runs[name]) for name in ("notes", "flow")}
            with torch.inference_mode():
                scores.songs(models, transformer.eval(), splits)
        elif job == "tools":
            scores.tools(stoker.load(runs["notes"]), splits["test"])
        else:
            chorales(folder)


if __name__ == "__main__":
    main()
