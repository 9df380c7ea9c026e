"""A change to what is prepared from some sample files must come with a new version of that kind of entry."""

import importlib.metadata
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas
import pytest
from support.commands import command, write_csv, write_jsonl
from support.songs import write_midi

import stoker
from stoker.inputs import cache_versions
from stoker.inputs.cache import Entry, cache_folder, cached
from stoker.inputs.cache_versions import KINDS
from stoker.runs.files import digest_of

STORED = Path(__file__).parents[1] / "stored" / "format-1"
# kind: (its versions, from "inputs" on; a digest of what it holds; a projection of a model's outputs)
RECORDED = {
    "boosting": ("1.3.2.2.1", "c111c4cd34b3bdf2", -2.0438),
    "centroids": ("1.3.2.2.1", "fdd58b88317a71e4", -4.4763),
    "corpus": ("1.1", "77269c6870962794", 0.0),
    "decide": ("1.3.2.2", "74164d11d0dd5cb5", 0.0),
    "documents": ("1.4", "8a48c9d9cd840d69", 0.0),
    "examples": ("1.3", "8855da208ba2e4ca", 0.0),
    "latents": ("1.1.1", "1cc7bc9b8dc24d7e", -1.4473),
    "prior": ("1.3.2.2.1", "fbf65bef96663b56", 0.0),
    "scored": ("1.3.2", "61a955606b5eb1ad", 0.0),
    "sheets": ("1.1.1", "eec1198660c75f97", 0.0),
    "songs": ("1.1", "c4a1ea6aa2183150", 0.0),
    "taught": ("1.4.1.1", "cd7f5b9357db5b82", -0.0033),
    "tfidf": ("1.3.2.2.1", "8f587b8908d99cb6", -2.1138),
    "tokens": ("1.3.2.2.1", "e23156ddbe7190e3", 0.0),
    "trees": ("1.3.2.2.1", "6d3ec44a20a99d43", 68.6155),
    "vectors": ("1.3.2.2.1.1", "831b23b72796ed97", -0.1899),
    "windows": ("1.4.1", "e2f7cb774515295d", 0.0),
}
# Their last bits depend on the processor.
MODEL_OUTPUTS = {"vectors", "latents", "boosting", "centroids", "prior", "taught", "tfidf", "trees"}
TEXTS = [
    "The  Card is late ",
    "où est ma carte ? Déjà payée, très chère",
    'my "pin"\nis locked',
    "anna lives in oslo " * 30,
]


def write_tables():
    rows = [
        [f"{TEXTS[n % 4]} {n}", f"{n * 7 % 31},5", f"{n % 28 + 1}.03.2021", ["N/A", "north", "South "][n % 3]]
        for n in range(40)
    ]
    table = pandas.DataFrame(rows, columns=["text", "amount", "day", "region"])
    table["label"] = ["card", "pin", "Card", "card", "pin"] * 8
    table.to_csv("legacy.csv", sep=";", encoding="cp1252", index=False)
    table[:9].assign(text="new " + table.text).to_csv("test.tsv.gz", sep="\t", index=False)
    typed = table.assign(amount=np.arange(40) / 4, day=pandas.date_range("2021-01-30", periods=40))
    typed.to_excel("sheet.xlsx", index=False)
    typed.to_parquet("typed.parquet")
    records = [{"state": {"size": n, "tags": ["a", "b"][: n % 3]}, "label": n % 2 == 0} for n in range(40)]
    write_jsonl(Path("records.jsonl"), records)
    np.savez("arrays", x=np.arange(480, dtype=np.float32).reshape(240, 2) % 23 / 10, label=np.arange(240) % 2)
    write_csv(Path("many.csv"), ["size", "label"], [[n / 2, f"class {n // 2}"] for n in range(460)])
    own = [
        {"text": f"late {n}", "choices": [f"card {n}", f"pin {n}"], "label": f"pin {n}"} for n in range(30)
    ]
    write_jsonl(Path("own.jsonl"), own)
    names = [
        "legacy.csv",
        "sheet.xlsx",
        "typed.parquet",
        "records.jsonl",
        "many.csv",
        "own.jsonl",
        "arrays.npz",
    ]
    tasks = [f'[tasks.{Path(name).stem}]\ndata = "{name}"\n' for name in names]
    Path("tasks.toml").write_text(f'{tasks[0]}test = "test.tsv.gz"\n' + "".join(tasks[1:]))


def write_articles_and_songs():
    Path("articles").mkdir()
    for n in range(8):
        text = f"{TEXTS[n % 4]} {n}"
        files = {
            "md": f"---\ntitle: x\n---\n# {n}\n\nA *[card](http://x)* `is` &amp; {text}\n\n- [pin {n}](y)\n",
            "html": f"<h1>Oslo {n}</h1><script>x</script><p><a href='x'>Anna</a>&nbsp;has<br>a {text}</p>",
            "conll": f"Anna B-PER\nBerg I-PER\nhas O\n{n} O\n\nin O\nOslo{n} B-LOC\n",
            "jsonl": json.dumps({"text": f"my pin: {text}", "spans": [[3, 6, "thing"]]}),
        }
        for suffix, content in files.items():
            Path("articles", f"{n}.{suffix}").write_text(content, encoding="utf-8", newline="\r\n")
        tune = [(beat / 3 + 0.01, 0.3 + beat % 2, 60 + beat * (n + 2) % 13) for beat in range(18)]
        drums = [(beat, 0.25, 36 + n) for beat in range(6)]
        write_midi(Path("songs", f"{n}.mid"), [(73, tune), ("drums", drums)], [(0, 3, 4), (3, 4, 4)], 90 + n)
    write_jsonl(Path("val.jsonl"), [{"text": TEXTS[0], "spans": [[5, 9, "thing"]]}])
    Path("corpus").mkdir()
    Path("corpus/lines.txt").write_text("\n".join(f"{t} {n}" for n in range(9) for t in TEXTS), "utf-16")
    for path in (Path("articles/0.md"), Path("articles/1.jsonl"), Path("legacy.csv")):
        Path("corpus", path.name).write_bytes(path.read_bytes())


def prepare_every_kind():
    write_tables()
    write_articles_and_songs()
    Path("stored").symlink_to(STORED)  # entries hold the names of files
    encoder, vae = "--encoder stored/encoder", "--width 32 --layers 1 --prior-width 16 --prior-layers 1"
    commands = [
        f"decide tasks.toml {encoder}",
        f"decide stored/decide.jsonl {encoder} --freeze-encoder --no-lexical",
        f"tag articles {encoder}",
        f"tag stored/tag.jsonl {encoder} --teacher stored/tag-model --val val.jsonl "
        "--unlabelled corpus/lines.txt",
        "distill corpus --teacher stored/encoder --max-tokens 32 --width 8 --heads 1 --relation-heads 2",
        f"music songs --init stored/music-model --new-data --freeze-vae {vae}",
    ]
    for number, words in enumerate(commands):
        flags = ["--steps", 9, "--stop-after", "1 steps", "--device", "cpu", "--precision", "fp32"]
        command("train", *words.split(), *flags, "--out", f"run{number}", code=75)


def content_by_kind():
    digests, projections = defaultdict(list), defaultdict(float)
    for manifest in cache_folder().glob("*/entry.json"):
        kind, exact = manifest.parent.name.partition("-")[0], json.loads(manifest.read_text())
        for name in exact["files"] if kind in MODEL_OUTPUTS else ():
            if (array := np.load(manifest.with_name(name))).dtype.kind == "f":
                exact["files"][name] = array.shape
                projections[kind] += (
                    array.ravel() @ np.cos(np.arange(array.size) ** 2) / max(array.size, 1) ** 0.5
                )
        digests[kind].append(digest_of([exact["facts"], exact["files"]]))
    return {kind: (digest_of(sorted(own)), float(projections[kind])) for kind, own in digests.items()}


def versions(kind):
    return [*versions(KINDS[kind].built_from), str(KINDS[kind].version)] if kind else []


def test_prepared_data_changes_only_with_its_version(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare_every_kind()
    found, to_do = content_by_kind(), []
    assert found.keys() == KINDS.keys() - {"inputs"}, "Each kind needs a line in KINDS, and a sample here."
    for kind, (digest, projection) in sorted(found.items()):
        version, *content = RECORDED.get(kind, [None])
        if version != (now := ".".join(versions(kind))):
            to_do.append(f'Put in RECORDED:  "{kind}": ("{now}", "{digest}", {round(projection, 4)}),')
        elif content != [digest, pytest.approx(projection, abs=2e-3)]:
            to_do.append(f'"{kind}" holds other data now. Raise its version in inputs/cache_versions.py.')
    assert not to_do, "\n".join(to_do)


def test_an_entry_outlives_an_upgrade_unless_what_decides_its_content_changed(monkeypatch):
    def built():
        kinds = []
        for kind in ("examples", "tokens", "songs", "unlisted"):
            cached(kind, "key", lambda kind=kind: kinds.append(kind) or Entry({}, {}))
        return kinds

    assert len(built()) == 4
    monkeypatch.setattr(cache_versions, "__version__", f"{stoker.__version__}.1")
    assert built() == ["unlisted"]
    monkeypatch.setitem(KINDS, "examples", KINDS["examples"]._replace(version=1000))
    assert built() == ["examples", "tokens"]
    installed = cache_versions._installed_version
    monkeypatch.setattr(cache_versions, "_installed_version", lambda n: n != "tokenizers" and installed(n))
    assert built() == ["tokens"]


def test_the_libraries_are_named_as_they_are_installed():
    for library in " ".join(kind.libraries for kind in KINDS.values()).split():
        assert importlib.metadata.version(library)
