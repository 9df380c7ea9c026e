"""The manual's commands and programs run, on small files of the names that it uses."""

import random
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
import transformers
from support.commands import command, write_csv, write_jsonl
from support.encoders import tiny_bert
from support.serving import ManualServers
from support.short_music import short_music
from support.songs import write_midi, write_tune
from support.tables import WORDS, tickets

import stoker
from stoker.recipes.distill.data.sources import sources_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# A page may use the runs of those before it in its group.
GROUPS = [
    ["README", "own-model", "transformers", "training", "learning-rate", "shards", "moving"],
    [
        "decide",
        "decide-tasks",
        "tag",
        "links",
        "distill",
        "watching",
        "audit",
        "forks",
        "debugging",
        "shipping",
        "serve",
        "jev",
    ],
    ["forecast", "backtest"],
    ["music", "music-tools"],
    ["improving"],
]
# In place of a budget, and of what would be downloaded.
SMALL = {
    "decide": "--steps 4 --encoder bert",
    "tag": "--steps 2 --encoder bert",
    "forecast": "--steps 4 --width 16",
    "distill": "--steps 2 --teacher bert --width 8 --heads 1 --relation-heads 2 --layers 1 --max-tokens 32",
    "music": "--steps 8 --width 32 --layers 1 --prior-width 16 --prior-layers 1 --batch-size 8",
}


def write_files():
    chance = random.Random(0)
    tiny_bert(Path("bert"), WORDS)
    shutil.copytree(ROOT / "examples", "examples")
    rows = pandas.read_csv(tickets(Path("labelled.tsv"), 60), dtype=str, keep_default_na=False)
    for name, part in (("tickets.csv", rows[:45]), ("held_out.csv", rows[45:])):
        write_csv(Path(name), ["text", "category"], part.values)
    write_csv(Path("new_tickets.csv"), ["id", "text", "category"], rows.itertuples())
    for folder in ("corpus", "articles/train", "articles/valid", "articles/test", "drafts"):
        Path(folder).mkdir(parents=True)
        for number in range(3):
            words = [" ".join(chance.choices(WORDS, k=12)) for _ in range(2)]
            Path(folder, f"{number}.md").write_text(" [card](http://x) ".join(words))
    Path("data").mkdir()
    for name in ("train-0", "train-1", "val-0"):
        pandas.DataFrame({"x": [[1.0, 2.0]] * 50, "y": 3.0}).to_parquet(f"data/{name}.parquet")
    shutil.copy("drafts/0.md", "draft.md")
    Path("inbox.txt").write_text("\n".join(rows.text))
    days = pandas.date_range("2010-06-01", "2022-03-01", freq="3W", name="Date")
    steps = np.random.default_rng(0).normal(0, 0.02, (len(days), 2))
    frame = pandas.DataFrame(np.exp(steps.cumsum(axis=0)), days, ["AAPL", "MSFT"])
    frame.to_csv("prices.csv")
    frame.add_prefix("other ").to_csv("other_assets.csv")
    for number in range(4):
        write_tune(Path("songs", f"{number}.mid"), number, 2, bars=4)
    write_midi(Path("melody.mid"), [(73, [(0, 2, 60), (4, 2, 64)])])
    return {
        "stoker": stoker,
        "torch": torch,
        "transformers": transformers,
        "frame": frame,
        "draft": "Read *my* card.",
    }


def run(words):
    if words[0] == "train":
        shutil.rmtree(words[words.index("--out") + 1], ignore_errors=True)
        if "--budget" in words:
            del words[words.index("--budget") : words.index("--budget") + 2]
        small = SMALL[words[1]].replace(" --teacher bert" * ("--teacher" in words), "").split()
        words += small[:2] if {"--encoder", "offline"} & set(words) else small
    if words[0] == "fork":
        words[words.index("--step") + 1] = "2"
    if "--script" in words:
        shutil.rmtree("runs/mine", ignore_errors=True)
        exec(Path(words[-1]).read_text().replace("epochs=30", "epochs=1"), {})
    command(*words)


def blocks(name):
    page = ROOT / "README.md" if name == "README" else ROOT / "docs" / f"{name}.md"
    return re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group[0])
@short_music()
def test_commands_and_programs_run(group, tmp_path, monkeypatch, request):
    request.addfinalizer((servers := ManualServers()).close)
    monkeypatch.chdir(tmp_path)
    variables, done = write_files(), 0
    for kind, text in (block for name in group for block in blocks(name)):
        if kind == "toml" and "[tasks.topic]" in text:
            Path("tasks.toml").write_text(text + "rows = 100")
        elif kind == "python":
            shutil.rmtree("runs/mine", ignore_errors=True)
            exec(text.replace("http://127.0.0.1:8000", servers.url), dict(variables))
            done += 1
        for line in re.findall(r"^stoker (.*)", text, re.MULTILINE) if kind == "sh" else ():
            words = shlex.split(line, comments=True)
            servers.start(words[1:]) if words[0] == "serve" else run(words)
            done += 1
    assert done >= 2 * len(group)


def test_the_settings_files_are_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = "commands", "distill", "decide-tasks"
    settings, corpus, hand = ([text for kind, text in blocks(n) if kind == "toml"][-1] for n in names)
    for name, text in {"settings.toml": settings, "corpus.toml": corpus, "hand.toml": hand}.items():
        Path(name).write_text(text)
    rows = [[number, number % 7, "ab"[number % 2]] for number in range(40)]
    write_csv(Path("test.csv"), ["ticket_number", "age", "category"], rows)
    command("train", "decide", "test.csv", "--config", "settings.toml", "--steps", 2, "--out", "first")
    Path("reviews.txt.gz").touch()
    assert [source.cap for source in sources_of(Path("corpus.toml"), ())] == [None, 100_000]
    write_jsonl(
        Path("hands.jsonl"), [{"cards": [number, age], "label": label} for number, age, label in rows]
    )
    [code] = (text for _, text in blocks("decide-tasks") if "class Hand" in text)
    Path("encoders.py").write_text("import torch\n" + code)
    command("train", "decide", "hand.toml", "--steps", 2, "--out", "second")


def test_every_page_with_a_command_or_a_program_is_run():
    named = [page.stem for page in PAGES if re.search(r"```python|```sh\nstoker ", page.read_text())]
    assert sorted(named) == sorted(name for group in GROUPS for name in group)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
