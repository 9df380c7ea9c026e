import importlib.metadata
import json
import random
import re
import shutil
import signal
import subprocess
from html.parser import HTMLParser
from unittest import mock

import pandas
import pytest
import torch
import transformers
from sklearn.metrics import precision_recall_fscore_support
from support.commands import as_program, command, replayed, write_jsonl
from support.encoders import tiny_bert, tiny_deberta
from support.pages import Page
from support.processes import Process
from support.toy import assert_identical, checkpoints, events, summary
from tokenizers import Tokenizer

import stoker
from stoker.recipes.tag import demo
from stoker.recipes.tag.config import Config
from stoker.recipes.tag.data import portable
from stoker.recipes.tag.train import class_weights, log_tags

PLAIN = ["we", "like", "to", "read", "about", "things", "every", "day", "서울", "😀"]
LINKED = ["rust book", "cargo", "go blog post"]
WORDS = [*PLAIN[:-2], *" ".join(LINKED).split()]


def article(chance, paragraphs=4):
    def paragraph():
        parts = chance.choices(PLAIN, k=chance.randint(9, 40))
        phrase = chance.choice(LINKED)
        parts.insert(chance.randrange(len(parts)), f"[{phrase}](/{phrase.split()[0]})")
        return " ".join(parts)

    return "\n\n".join(paragraph() for _ in range(paragraphs))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("files"), random.Random(0)
    for name, count in (("train", 40), ("test", 8)):
        (folder / name).mkdir()
        for number in range(count):
            (folder / name / f"{number}.md").write_text(article(chance))
    tiny_bert(folder / "bert", WORDS)
    tiny_deberta(folder / "deberta", WORDS)
    return folder


def arguments(files, kind):
    flags = {
        "bert": [
            "--encoder",
            files / "bert",
            "--lr",
            5e-3,
            "--class-weights",
            "link=3",
            "--label-smoothing",
            0.05,
        ],
        "deberta": ["--preset", "large", "--encoder", files / "deberta", "--lr", 1e-2, "--batch-size", 2],
        "fresh": ["--preset", "offline", "--max-tokens", 32, "--batch-size", 8],
    }
    return ["train", "tag", files / "train", "--test", files / "test", "--steps", 60, *flags[kind]]


@pytest.fixture(scope="module")
def trained(files):
    def run_of(kind):
        if not (files / "runs" / kind).exists():
            command(*arguments(files, kind), "--out", files / "runs" / kind)
        return files / "runs" / kind

    return run_of


every_kind = pytest.mark.parametrize("kind", ["bert", "deberta", "fresh"])


@every_kind
def test_it_learns_and_the_saved_model_scores_as_the_summary_says(files, trained, tmp_path, kind):
    found = summary(trained(kind))
    assert found["metrics"]["span_f1"] > 0.9
    assert events(trained(kind), "train")[-1]["terms"]["tag_recall"] > 0.8
    assert found["baselines"]["dictionary"]["span_f1"] == 1
    assert (found["scored_on"]["rows"], found["scored_on"]["spans"]) == (8, 32)
    shutil.copytree(trained(kind) / "model", tmp_path / "moved")
    scored = json.loads(command("evaluate", tmp_path / "moved", files / "test", "--json").out)
    assert (scored["metrics"], scored["intervals"]) == (found["metrics"], found["intervals"])


def test_killed_and_resumed_the_recipe_gives_an_identical_model(files, trained, tmp_path):
    process = Process(as_program, *arguments(files, "fresh"), "--out", tmp_path, "--checkpoint-every", 1)
    process.until(lambda: any(int(path.name[:6]) > 20 for path in checkpoints(tmp_path)))
    assert process.kill() == -signal.SIGKILL
    command("resume", tmp_path, "--checkpoint-every", 100)
    assert_identical(tmp_path, trained("fresh"))
    for name in ("tag.json", "scorer.json", "targets.json", "targets.safetensors"):
        assert (tmp_path / "model" / name).read_bytes() == (trained("fresh") / "model" / name).read_bytes()


def test_the_large_preset_sets_what_it_says(trained):
    record = json.loads((trained("deberta") / "run.json").read_text())
    stage = record["plan"]["stages"]["main"]
    settings = [stage["optim"][key] for key in ("schedule", "warmup", "weight_decay", "eps", "clip")]
    assert settings == ["linear", 0.1, 0.01, 1e-6, 1.0]
    assert (stage["select"]["patience"], record["config"]["max_tokens"]) == (2, 512)
    assert events(trained("deberta"), "start")[0]["precision"] == "bf16"


@pytest.mark.parametrize("kind", ["bert", "deberta"])
def test_no_span_of_a_long_text_is_lost_and_offsets_count_characters(trained, kind):
    text = "😀 we read 서울 about\x00 things cafe\u0301 every day rust book we like " * 150
    [answer] = stoker.load(trained(kind)).predict([text])
    assert list(answer) == ["id", "text", "spans"]
    assert all(text[span["start"] : span["end"]] == span["text"] for span in answer["spans"])
    assert sum(span["text"] == "rust book" for span in answer["spans"]) >= 145
    assert all(0 < span["score"] <= 1 and span["label"] == "link" for span in answer["spans"])


DRAFT = "# cargo\r\n\r\nwe read [cargo](/c) 😀 every day\r\n> we like *rust* book &amp; read go blog post\r\n"


@pytest.fixture
def draft(tmp_path):
    (tmp_path / "draft.md").write_bytes(DRAFT.encode())
    return tmp_path / "draft.md"


def test_suggestions_have_their_place_in_the_source_and_leave_links_alone(trained, draft):
    [answer] = command("predict", trained("bert"), draft).lines
    places = [span["source"] for span in answer["spans"]]
    assert [DRAFT[place["start"] : place["end"]] for place in places] == ["*rust* book", "go blog post"]
    assert (places[0]["line"], places[0]["column"]) == (4, 11)
    assert stoker.load(trained("bert")).predict([DRAFT], markup="markdown")[0]["spans"] == answer["spans"]
    [capped] = command("predict", trained("bert"), draft, "--max-spans", 1).lines
    assert capped["spans"] == [max(answer["spans"], key=lambda span: span["score"])]
    assert command("predict", trained("bert"), draft, "--threshold", 0.999).lines[0]["spans"] == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-be", "gb18030"])
def test_links_go_into_a_draft_and_every_other_byte_stays(trained, draft, tmp_path, monkeypatch, encoding):
    def spelt(text):
        return ("\ufeff" * encoding.endswith("be") + text + "\r\n\r\n```\ncargo 我们读书\r```").encode(
            encoding
        )

    draft.write_bytes(spelt(DRAFT))
    linked = DRAFT.replace("*rust* book", "[*rust* book](/rust)").replace(
        "go blog post", "[go blog post](/go)"
    )
    monkeypatch.chdir(tmp_path)
    flags = ["--encoding", "gb18030", "--out", out := tmp_path / "out.txt"]
    assert "added: 2" in command("predict", trained("bert"), "draft.md", "--apply", *flags).err
    assert out.read_bytes() == spelt(linked)
    command("predict", trained("bert"), draft, "--diff", *flags)
    subprocess.run(["patch", "-p0", "--batch", "-i", out], check=True)
    assert draft.read_bytes() == spelt(linked)


def test_apply_takes_a_page_and_further_targets_and_refuses_what_it_cannot_write(trained, files, tmp_path):
    assert summary(trained("bert"))["tables"]["first target"]["model"]["right_if_known"] == 1
    model, page = stoker.load(trained("bert")), '<p title="cargo">we read cargo every day'
    (tmp_path / "pages.csv").write_text("url,title\n/cargo/,Cargo")
    model.add_pages(tmp_path / "pages.csv")
    assert model.apply(page, markup="html") == page.replace("d cargo", 'd <a href="/cargo/">cargo</a>')
    assert "pass --diff" in command("predict", trained("bert"), files / "test", "--apply", code=2).err
    assert ".md or .html" in command("predict", trained("bert"), tmp_path / "pages.csv", "--diff", code=2).err


def test_an_export_finds_the_spans_of_the_second_stage(trained, tmp_path):
    command("export", trained("bert"), "--to", "hf", "--out", tmp_path / "hf")
    network = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "hf").requires_grad_(
        False
    )
    tagger = portable.Tagger(
        lambda feed: network(torch.tensor(feed["input_ids"])).logits.softmax(2), tmp_path / "hf"
    )
    texts = ["", "we read cargo every day we like rust book and cargo"]
    for text, line in zip(texts, stoker.load(trained("bert")).predict(texts), strict=True):
        own = [{key: value for key, value in span.items() if key != "targets"} for span in line["spans"]]
        assert tagger(text) == [pytest.approx(span, abs=1e-4) for span in own]
    assert own


def test_the_users_text_stays_text_in_both_views(trained, tmp_path):
    text = "<script>alert(1)</script> \x1b[2J we read cargo every day"
    (tmp_path / "a.jsonl").write_text(json.dumps({"id": "<img src=x>", "text": text}))
    shown = command("predict", trained("bert"), tmp_path / "a.jsonl", "--view", "terminal").out
    assert "[cargo]{link" in shown and "\x1b" not in shown
    command("predict", trained("bert"), tmp_path / "a.jsonl", "--out", tmp_path / "a.html")
    parser, tags = HTMLParser(), set()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed((tmp_path / "a.html").read_text())
    assert tags == {"meta", "title", "style", "h2", "p", "mark"}


@pytest.mark.parametrize("kind", ["bert", "fresh"])
def test_predictions_train_another_model_which_can_start_from_the_first(files, trained, tmp_path, kind):
    texts = [re.sub(r"\[|\]\(/\w+\)", "", path.read_text()) for path in (files / "train").iterdir()]
    (tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    command("predict", trained(kind), tmp_path / "texts.jsonl", "--out", tmp_path / "silver.jsonl")
    parent = shutil.copytree(trained(kind), tmp_path / "parent")
    flags = ["--init", parent, "--steps", 2, "--lr", 0, "--stop-after", "1steps", "--out", tmp_path / "run"]
    command("train", "tag", tmp_path / "silver.jsonl", *flags, code=75)
    parent = parent.rename(tmp_path / "moved")
    command("resume", tmp_path / "run")
    assert summary(tmp_path / "run")["metrics"]["span_f1"] > 0.9  # it has the encoder, and no second stage
    assert summary(tmp_path / "run")["scored_on"]["rows"] == 40 - trained_on(parent, files / "train")
    name = "encoder/tokenizer.json"  # it holds the size of a window too
    assert (tmp_path / "run" / "model" / name).read_text() == (parent / "model" / name).read_text()


def trained_on(run, path):
    return int(re.search(r"(\d+) of \d+ texts were left out", command("evaluate", run, path).err)[1])


def test_init_refuses_another_encoder_of_the_same_shape(files, trained, tmp_path):
    flags = ["--init", trained("bert"), "--encoder", tiny_bert(tmp_path / "other", WORDS[::-1])]
    done = command("train", "tag", files / "train", *flags, "--out", tmp_path / "run", code=2)
    assert "does not fit" in done.err


def test_evaluate_scores_trained_texts_only_on_request(files, trained, tmp_path):
    def scored(path, *flags):
        return json.loads(command("evaluate", trained("bert"), path, "--json", *flags).out)["scored_on"][
            "rows"
        ]

    record = json.loads((trained("bert") / "run.json").read_text())
    assert scored(files / "train") == int(record["data"]["val"].split()[0])
    assert scored(files / "train", "--all-rows") == 40
    assert "--all-rows" in command("evaluate", trained("bert"), files / "train" / "0.md", code=2).err


def test_spans_of_an_unknown_label_count_against_the_headline(trained, tmp_path):
    rows = [
        {"text": f"we read cargo every day{' we' * n}", "spans": [[8, 13, ["LINK ", "x"][n % 2]]]}
        for n in range(8)
    ]
    scores = json.loads(
        command("evaluate", trained("bert"), write_jsonl(tmp_path / "a.jsonl", rows), "--json").out
    )
    assert (scores["metrics"]["span_recall"], scores["scored_on"]["spans"]) == (0.5, 8)


def test_each_line_names_its_row_and_blank_rows_keep_theirs(trained, tmp_path):
    frame = pandas.DataFrame({"text": ["we read cargo every day", None, "we like rust book"]})
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    lines = command("predict", trained("bert"), tmp_path / "a.jsonl").lines
    assert [(line.pop("row"), len(line["spans"])) for line in lines] == [(1, 1), (2, 0), (3, 1)]
    assert stoker.load(trained("bert")).predict(frame) == lines
    assert command("predict", trained("bert"), tmp_path).lines[2]["file"] == str(tmp_path / "a.jsonl")


def test_pretokenised_windows_train_with_several_labels(files, tmp_path):
    tokenizer, chance = Tokenizer.from_file(str(files / "bert" / "tokenizer.json")), random.Random(0)
    tags = {"[CLS]": -100, "[SEP]": -100, "[PAD]": -100, "cargo": 1, "rust": 2}
    tokenizer.enable_padding(length=12)
    with (tmp_path / "a.jsonl").open("w") as file:
        for _ in range(200):
            found = tokenizer.encode(" ".join(chance.sample(WORDS, 6)))
            labels = [tags.get(token, 0) for token in found.tokens]
            print(
                json.dumps(
                    {"input_ids": found.ids, "attention_mask": found.attention_mask, "labels": labels}
                ),
                file=file,
            )
    flags = [
        "--encoder",
        files / "bert",
        "--steps",
        50,
        "--lr",
        5e-3,
        "--label-names",
        "O",
        "B-tool",
        "B-language",
    ]
    assert "language" in command("train", "tag", tmp_path / "a.jsonl", *flags, "--out", tmp_path / "run").out
    [answer] = stoker.load(tmp_path / "run").predict(["we like rust to read cargo"])
    assert [(span["text"], span["label"]) for span in answer["spans"]] == [
        ("rust", "language"),
        ("cargo", "tool"),
    ]
    assert len(command("predict", tmp_path / "run", tmp_path / "a.jsonl").lines) == 200


def test_the_logged_precision_and_recall_are_scikit_learns():
    found, true = torch.randint(5, (2, 200), generator=torch.Generator().manual_seed(0))
    log_tags(step := stoker.Step(0, 1), found, true)
    expected = precision_recall_fscore_support(true, found, labels=[1, 2, 3, 4], average="micro")[:2]
    assert (step.terms["tag_precision"].value, step.terms["tag_recall"].value) == pytest.approx(expected)


def test_class_weights_come_from_the_flag_or_from_the_data():
    counts = torch.tensor([900.0, 60, 40, 1, 0])
    assert class_weights(counts, ["a", "b"], Config(class_weights=("b=25",))).tolist() == [1, 1, 1, 25, 25]
    assert class_weights(counts, ["a", "b"], Config(class_weights=("auto",))).tolist() == [1, 3, 3, 30, 30]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("no links in this plain text at all", [], "no link or span"),
        ("one [link](/a) in a text of six words", [], "in one article only"),
        (None, ["--class-weights", "lnik=2"], 'Did you mean "link"'),
        (None, ["--class-weights", "2"], "LABEL=WEIGHT"),
    ],
)
def test_bad_input_exits_2_before_a_run_folder_is_made(files, tmp_path, content, flags, message):
    (tmp_path / "a.md").write_text(content or "")
    data = tmp_path / "a.md" if content else files / "train"
    assert message in command("train", "tag", data, *flags, "--out", tmp_path / "run", code=2).err
    assert not (tmp_path / "run").exists()


def test_the_demo_learns_from_installed_readmes(tmp_path, monkeypatch):
    monkeypatch.setitem(demo.SETTINGS, "steps", 20)
    some = [
        *map(importlib.metadata.distribution, "torch rich pillow tyro safetensors markdown-it-py".split())
    ]
    monkeypatch.setattr(demo, "importlib", mock.Mock(**{"metadata.distributions.return_value": some}))
    done = command("demo", "tag", "--out", tmp_path)
    assert "dictionary" in done.out
    assert summary(tmp_path)["metrics"]["token_recall"] > 0
    assert command(*done.err.rpartition("Try it: stoker ")[2].split()).lines[0]["links"]


def test_the_report_highlights_spans_and_a_replay_names_files(trained, files):
    page = Page(trained("bert"))
    assert {"class": "right"} in page.attributes["mark"][3:]
    assert set(LINKED) <= {word for text in page.texts["mark"] for word in LINKED if text.startswith(word)}
    places = replayed(trained("bert"), 59)
    assert all(re.fullmatch(rf"{files / 'train'}/\d+\.md, characters \d+ to \d+", place) for place in places)


def test_by_default_only_windows_with_a_span_are_repeated_and_a_longer_run_keeps_that(files, tmp_path):
    chance = random.Random(0)
    texts = [" ".join(chance.choices(PLAIN[:-2], k=9)) for _ in range(180)]
    rows = [{"text": f"cargo {t}", "spans": [[0, 5, "link"]] * (n % 4 == 0)} for n, t in enumerate(texts)]
    train, val = write_jsonl(tmp_path / "a.jsonl", rows[:160]), write_jsonl(tmp_path / "b.jsonl", rows[160:])
    flags = ["train", "tag", train, "--val", val, "--encoder", files / "bert", "--batch-size", 2]
    command(*flags, "--out", run := tmp_path / "run", "--stop-after", "3 steps", code=75)
    assert events(run, "stage")[0]["steps"] == (3 * 40 + 120) / 2
    lines = [int(re.search(r"line (\d+)", place)[1]) for step in (1, 2, 3) for place in replayed(run, step)]
    assert max(lines) <= 160
    command(*flags, "--out", run, "--epochs", 2, "--extend", "--stop-after", "4 steps", code=75)
    command(*flags, "--out", plain := tmp_path / "plain", "--epochs", 3, "--stop-after", "1 step", code=75)
    assert events(plain, "stage")[0]["steps"] == 3 * 160 / 2


@pytest.fixture
def run(trained):
    return trained("bert")


def test_evaluate_writes_each_text_and_their_counts_give_its_scores(files, run, tmp_path):
    scores = json.loads(command("evaluate", run, files / "test", "--json", "--out", tmp_path / "a.jsonl").out)
    lines = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    right = sum(span in line["answer"] for line in lines for span in line["prediction"])
    both = sum(len(line["answer"]) + len(line["prediction"]) for line in lines)
    assert len(lines) == 8 and scores["metrics"]["span_f1"] == pytest.approx(2 * right / both)
    assert {span["text"] for line in lines for span in line["answer"]} == {*LINKED}
    stored = [json.loads(line)["sums"]["span_f1"] for line in (run / "scored.jsonl").read_text().splitlines()]
    assert [sum(part) for part in zip(*stored, strict=True)] == [2 * right, both]


def test_a_table_has_a_row_for_each_span_with_the_kept_columns(run, tmp_path):
    texts = ["we read cargo every day about rust book things", "we like to read", "to read cargo every day"]
    data = write_jsonl(tmp_path / "a.jsonl", [{"Ticket": n, "text": text} for n, text in enumerate(texts)])
    lines = command("predict", run, data, "--keep", "ticket").lines
    command("predict", run, data, "--keep", "ticket", "--view", "spans", "--out", tmp_path / "a.xlsx")
    rows = pandas.read_excel(tmp_path / "a.xlsx")[["ticket", "text", "start", "label"]].values.tolist()
    assert rows == [[own["ticket"], s["text"], s["start"], "link"] for own in lines for s in own["spans"]]
    assert [row[0] for row in rows] == [0, 0, 2]
    assert (
        'no column "nr"'
        in command("predict", run, data, "--keep", "nr", "--out", tmp_path / "b.csv", code=2).err
    )
    assert not (tmp_path / "b.csv").exists()


def test_an_audit_finds_a_missing_link_and_a_needless_one_on_their_lines(files, run, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    shutil.copytree(files / "train", tmp_path / "train")
    record = json.loads((run / "run.json").read_text())
    record["command"]["data"] = str(tmp_path / "train")
    (tmp_path / "run" / "run.json").write_text(json.dumps(record))
    plain = "we like to read about things every day"
    (tmp_path / "train" / "new.md").write_text(
        f"# [cargo](/a)\n\n{plain}\n{plain} rust book {plain}\n\n{plain} [things](/b) {plain}\n"
    )
    first = command("audit", tmp_path / "run").lines[:2]
    assert {own["file"] for own in first} == {str(tmp_path / "train" / "new.md")}
    assert {(own["line"], own["span"], own["label"], own["suggested"]) for own in first} == {
        (4, "rust book", "O", "link"),
        (6, "things", "link", "O"),
    }


def test_a_push_holds_no_address_or_phrase_and_gives_the_same_spans(files, run, tmp_path, monkeypatch):
    def push(repo, pushed, public):
        for name, path in pushed.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, tmp_path / name)
        return True

    monkeypatch.setattr("stoker.shipping.hub.push", push)
    command("export", run, "--push-to-hub", "me/links")
    assert b"/rust" in (run / "model" / "targets.json").read_bytes()
    assert not any(re.search(rb"/rust|rust book", path.read_bytes()) for path in tmp_path.rglob("*.*"))
    ours, theirs = (command("predict", own, files / "test" / "0.md").lines for own in (run, tmp_path))
    assert [span | {"targets": None} for span in theirs[0]["spans"]] == [
        s | {"targets": None} for s in ours[0]["spans"]
    ]
    spans = stoker.load(tmp_path).predict(["we read rust book every day"])[0]["spans"]
    assert [span["text"] for span in spans] == ["rust book"]
