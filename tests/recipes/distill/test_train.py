import json
import re
import shutil
import signal
import unicodedata
from pathlib import Path

import numpy as np
import onnx
import pandas
import pytest
import torch
import transformers
from support.commands import as_program, command, replayed, write_csv
from support.encoders import tiny_teacher
from support.pages import Page
from support.processes import Process
from support.toy import assert_identical, checkpoints, events, summary

import stoker
from stoker.recipes.distill import demo

SIZES = ["--width", 16, "--embedding-width", 12, "--heads", 2, "--ffn-width", 32, "--relation-heads", 4]


@pytest.fixture(scope="module")
def files(tmp_path_factory, labelled):
    folder, rows = tmp_path_factory.mktemp("files"), list(labelled.items())
    (folder / "corpus.txt").write_text("\n".join(text for text, _ in rows[:300]), encoding="utf-8")
    write_csv(folder / "probe.csv", ["text", "label"], [*rows[300:], ("사막 wave", "sea")])
    return folder


@pytest.fixture(scope="module")
def arguments(files, teacher_of):
    def of(*flags, teacher=None):
        data = files / "corpus.txt", "--teacher", teacher or teacher_of("bert")
        return ["train", "distill", *data, *SIZES, "--precision", "fp32", *flags]

    return of


@pytest.fixture(scope="module")
def usual(arguments, files):
    return arguments(
        "--steps", 40, "--batch-size", 16, "--lr", 0.02, "--max-tokens", 16, "--probe", files / "probe.csv"
    )


@pytest.fixture(scope="module")
def run(usual, files):
    command(*usual, "--out", files / "run")
    return files / "run"


def test_the_student_comes_nearer_to_the_teacher_and_the_table_says_so(run, files, teacher_of):
    found = summary(run)
    model, (teacher, cut, static, tf_idf) = found["metrics"], found["baselines"].values()
    first, *_, last = (event["metrics"]["hidden_loss"] for event in events(run, "eval"))
    assert model["hidden_loss"] == pytest.approx(last, rel=1e-4) and last < first
    assert tf_idf["agreement"] < cut["agreement"] < teacher["agreement"] == pytest.approx(1)
    assert model["agreement"] > 0.3
    one_layer = transformers.AutoModel.from_pretrained(teacher_of("bert")).encoder.layer[0]
    assert teacher["parameters"] - cut["parameters"] == sum(
        weight.numel() for weight in one_layer.parameters()
    )
    assert 0 <= model["parameters"] - static["parameters"] < found["vocabulary"]["tokens"]
    assert model["megabytes"] * 1e6 == pytest.approx(
        (run / "model" / "model.safetensors").stat().st_size, abs=4e3
    )
    assert model["parameters"] == found["parameters"]["total"] < teacher["parameters"]
    assert all(row["latency_ms"] > 0 and row["probe_accuracy"] > 0.6 for row in (model, teacher, tf_idf))
    words = (files / "probe.csv").read_text(encoding="utf-8").split("\n", 1)[1].split()
    assert found["vocabulary"]["unknown_rate"] == {"held-out": 0, "probe": 1 / len(words)}


def test_the_moved_model_scores_as_the_summary_says(run, files, tmp_path):
    shutil.copytree(run / "model", tmp_path / "moved")
    scored = json.loads(command("evaluate", tmp_path / "moved", files / "probe.csv", "--json").out)
    assert scored["metrics"]["probe_accuracy"] == summary(run)["metrics"]["probe_accuracy"]
    assert scored["intervals"] == summary(run)["intervals"]


def test_killed_and_resumed_the_recipe_gives_an_identical_model(usual, run, tmp_path):
    process = Process(as_program, *usual, "--out", tmp_path, "--checkpoint-every", 1)
    process.until(lambda: any(int(path.name[:6]) > 8 for path in checkpoints(tmp_path)))
    assert process.kill() == -signal.SIGKILL
    command("resume", tmp_path, "--checkpoint-every", 100)
    assert events(tmp_path, "resume")
    assert_identical(tmp_path, run)
    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        assert (tmp_path / "model" / name).read_bytes() == (run / "model" / name).read_bytes()


def test_checkpoints_hold_nothing_of_the_teachers_network(run):
    assert {name for name in stoker.read_weights(run) if not name.startswith("albert.")} == {"axes"}


@pytest.mark.parametrize(
    ("layout", "flags"),
    [("roberta", ["--relation-weight", 1]), ("xlm-roberta", ["--no-share-layers"]), ("modernbert", [])],
)
def test_plain_transformers_loads_the_student_and_gives_the_same_embeddings(
    arguments, teacher_of, layout, flags, tmp_path
):
    any_teacher = teacher_of(layout)
    command(*arguments("--steps", 2, "--batch-size", 8, *flags, teacher=any_teacher), "--out", tmp_path)
    network, report = transformers.AutoModel.from_pretrained(tmp_path / "model", output_loading_info=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert type(network) is transformers.AlbertModel and not any(report.values())
    assert (
        len(tokenizer)
        == network.config.vocab_size
        < len(transformers.AutoTokenizer.from_pretrained(any_teacher))
    )
    texts = ["the oak and some moss", "zebra 바다 사막", ""]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    mask = batch["attention_mask"][..., None]
    with torch.no_grad():
        expected = (network(**batch).last_hidden_state * mask).sum(dim=1) / mask.sum(dim=1)
    with pytest.warns(stoker.StokerWarning):
        found = [row["embedding"] for row in stoker.load(tmp_path).predict(texts)]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_sentence_transformers_loads_the_model_folder(run, labelled):
    from sentence_transformers import SentenceTransformer

    texts, theirs = list(labelled)[:5], SentenceTransformer(str(run / "model"), device="cpu")
    np.testing.assert_allclose(theirs.encode(texts), stoker.load(run).embed(texts), atol=1e-5)
    assert theirs.max_seq_length == 16


def test_predict_keeps_the_order_and_reads_all_of_a_long_text(run, tmp_path):
    halves = ["oak " * 14, "ship " * 14]
    rows = [{"body": halves[0]}, {"body": None}, {"body": halves[1]}, {"body": halves}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    lines = command("predict", run, tmp_path / "rows.jsonl", "--field", "body").lines
    found, model = np.array([line["embedding"] for line in lines]), stoker.load(run)
    with pytest.warns(stoker.StokerWarning, match="1 rows have no text"):
        np.testing.assert_allclose(found[:3], model.embed([halves[0], None, halves[1]]), atol=1e-5)
    np.testing.assert_allclose(found[3], (found[0] + found[2]) / 2, atol=1e-5)
    assert model.predict([]) == []
    with pytest.raises(stoker.InputError, match="a list of texts"):
        model.predict("oak")
    with pytest.raises(stoker.InputError, match="one column"):
        model.predict(pandas.DataFrame({"text": ["oak"]}))


def test_predict_answers_every_row_and_says_which(run, tmp_path):
    (tmp_path / "a.txt").write_text("oak\n\nship\n")
    (tmp_path / "b.csv").write_text("id,text\n1,oak\n,\n3,ship\n")
    (tmp_path / "c.jsonl").write_text('{"text": "oak"}\n\n{"text": "ship"}\n')
    (tmp_path / "d.json").write_text('["oak", "", "ship"]')
    (tmp_path / "e.json").write_text('{"data": [{"text": "oak"}, {}, {"text": "ship"}]}')
    with pandas.ExcelWriter(tmp_path / "f.xlsx") as book:
        for sheet, texts in (("old", ["moss"]), ("new", ["oak", "", "ship"])):
            pandas.DataFrame({"text": texts}).to_excel(book, sheet_name=sheet, index=False)
    files, alone = sorted(tmp_path.iterdir()), command("predict", run, tmp_path / "a.txt").lines
    assert [[*line.items()][:-1] for line in alone] == [[("row", 1)], [("row", 2)], [("row", 3)]]
    lines = command("predict", run, tmp_path, "--sheet", "new").lines
    assert [(line["row"], line["file"]) for line in lines] == [(n, str(f)) for f in files for n in (1, 2, 3)]
    expected = [line["embedding"] for line in alone] * len(files)
    np.testing.assert_allclose([line["embedding"] for line in lines], expected, atol=1e-5)


def test_evaluate_leaves_out_the_texts_that_the_model_trained_on(run, labelled, tmp_path):
    def scored(rows, *flags, code=0):
        table = write_csv(tmp_path / "a.csv", ["text", "label"], rows)
        return command("evaluate", run, table, "--json", *flags, code=code)

    rows, held = list(labelled.items()), summary(run)["scored_on"]["rows"]
    assert json.loads(scored(rows).out)["scored_on"]["rows"] == len(rows) - 300 + held
    assert "--all-rows" in scored(rows[:40], code=2).err
    assert json.loads(scored(rows[:40], "--all-rows").out)["scored_on"]["rows"] == 40
    moved = shutil.copytree(run / "model", tmp_path / "moved")
    assert "no full record" in command("evaluate", moved, tmp_path / "a.csv").err


@pytest.mark.parametrize("form", ["onnx", "hf"])
def test_an_export_used_as_its_card_says_gives_predicts_answer_and_holds_no_text(
    run, files, labelled, form, tmp_path, monkeypatch
):
    int8 = ["--int8", "--test", files / "probe.csv"] * (form == "onnx")
    command("export", run, "--to", form, *int8, "--out", tmp_path / "out")
    monkeypatch.chdir(tmp_path / "out")
    exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], card := {})
    texts = ["", " ".join(list(labelled)[:9]), " ".join(labelled), unicodedata.normalize("NFD", "바다 oak")]
    own = stoker.load(run).vectors([*texts[:3], "바다 oak"])
    found = np.vstack([card["embed"](text) for text in texts])
    np.testing.assert_allclose(found, own, atol=0.1 * np.abs(own).max() if int8 else 1e-4)
    if int8:
        matrices = [
            w
            for w in onnx.load("model.onnx").graph.initializer
            if max(w.dims, default=0) >= 32 and min(w.dims) > 1
        ]
        assert {w.data_type for w in matrices if len(w.dims) == 2} == {onnx.TensorProto.INT8}
        # Two layers of six matrices, and the embeddings' projection.
        assert [node.op_type for node in onnx.load("model.onnx").graph.node].count("MatMulInteger") == 13
        exact, rounded = (
            re.search(rf"\| {name} .* (\S+)% \|", Path("README.md").read_text())[1]
            for name in ("fp32", "int8")
        )
        assert exact == f"{100 * summary(run)['metrics']['probe_accuracy']:.2f}"
        assert float(rounded) == pytest.approx(float(exact), abs=5)
        ids = card["tokenizer"].encode(texts[1]).ids
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            card["session"].run(None, {"input_ids": [ids], "attention_mask": [[1] * len(ids)]})
    published = b"".join(path.read_bytes() for path in [*Path().rglob("*.*"), *run.glob("model/**/*.*")])
    assert not any(text.encode() in published for text in labelled)


def test_the_korean_preset_sets_what_it_says(arguments, teacher_of, tmp_path):
    flags = arguments("--preset", "korean", "--stop-after", "1 steps", teacher=teacher_of("klue"))
    command(*flags, "--out", tmp_path, code=75)
    record = json.loads((tmp_path / "run.json").read_text())
    stage = record["plan"]["stages"]["main"]
    assert (stage["optim"]["lr"], stage["optim"]["warmup"], stage["batch_size"]) == (2e-4, 0.1, 128)
    assert set(events(tmp_path, "train")[0]["terms"]) == {"relation_loss", "q_loss", "k_loss", "v_loss"}
    assert not stage["data"]["task"]["augmented"] and not record["config"]["svd"]
    assert (events(tmp_path, "stage")[0]["steps"], record["config"]["max_tokens"]) == (30_000, 128)


def test_pure_minilmv2_learns_from_the_relations_alone_and_scores_the_test_texts(arguments, files, tmp_path):
    flags = "--preset", "minilmv2", "--steps", 20, "--lr", 0.02, "--batch-size", 8, "--precision", "bf16"
    command(*arguments(*flags, "--test", files / "probe.csv"), "--out", tmp_path)
    first, *_, last = (event["metrics"] for event in events(tmp_path, "eval"))
    for logged in (last, events(tmp_path, "train")[-1]["terms"]):
        kinds = [logged[f"{kind}_loss"] for kind in "qkv"]
        assert "hidden_loss" not in logged and sum(kinds) / 3 == pytest.approx(
            logged["relation_loss"], rel=0.01
        )
    assert last["loss"] == last["relation_loss"]
    assert last["loss"] < first["loss"]
    rows = len((files / "probe.csv").read_text(encoding="utf-8").splitlines()) - 1
    assert summary(tmp_path)["scored_on"] == {"split": "test", "rows": rows, "unit": "texts"}


def test_init_takes_over_an_earlier_student_token_by_token_with_its_teacher(files, run, tmp_path):
    sizes = [*SIZES[:4], *SIZES[6:], "--precision", "fp32"]
    again = "train", "distill", files / "corpus.txt", *sizes, "--init", run, "--steps", 1, "--lr", 0
    command(*again, "--vocabulary", 1000, "--max-tokens", 16, "--heads", 2, "--out", tmp_path / "more")
    recorded = [json.loads((one / "run.json").read_text()) for one in (run, tmp_path / "more")]
    assert len({(own["command"]["settings"]["teacher"], own["config"]["layers"]) for own in recorded}) == 1
    assert summary(tmp_path / "more")["vocabulary"]["tokens"] > summary(run)["vocabulary"]["tokens"]
    embeddings = (stoker.load(folder).embed(["바다 under the oak"]) for folder in (run, tmp_path / "more"))
    np.testing.assert_array_equal(*embeddings)
    refusal = command(*again, "--heads", 4, "--no-share-layers", "--out", tmp_path / "other", code=2).err
    assert "Pass --heads 2 --max-tokens 16 --share-layers." in refusal


def test_a_resume_with_another_teacher_is_refused(usual, run, teacher_of, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    changed = transformers.AutoModel.from_pretrained(shutil.copytree(teacher_of("bert"), tmp_path / "bert"))
    changed.encoder.layer[0].output.dense.bias.data += 1
    changed.save_pretrained(tmp_path / "bert")
    assert "teacher" in command(*usual, "--teacher", tmp_path / "bert", "--out", tmp_path / "run", code=2).err


def test_an_unfit_teacher_is_refused_before_the_corpus_is_read(teacher_of, tokenizer_of, tmp_path):
    (tmp_path / "broken.jsonl").write_text("{")
    short = tiny_teacher(tmp_path / "short", "bert", tokenizer_of("wordpiece"), spare_ids=-1)
    for teacher, flags, message in [
        (teacher_of("modernbert"), ["--preset", "korean"], "has the layout modernbert"),
        (short, [], "Its tokenizer is not its own"),
        (
            teacher_of("bert"),
            ["--hidden-weight", 0, "--relation-heads", 32],
            "--relation-heads one of 48, 24",
        ),
        (
            teacher_of("bert"),
            ["--relation-weight", 1, "--width", 90],
            "--width 90 cannot be split into --relation-heads 48",
        ),
        (teacher_of("bert"), ["--width", 48 * 10**9], "from 1 to 6144"),
        (teacher_of("bert"), ["--teacher-layer", 4], "layers 1 to 3"),
        (teacher_of("klue"), ["--max-tokens", 129], "--max-tokens 128"),
        (teacher_of("bert"), ["--hidden-weight", 0, "--relation-weight", 0], "Both losses"),
        (teacher_of("bert"), [], "broken.jsonl, line 1"),
    ]:
        given = tmp_path / "broken.jsonl", "--teacher", teacher, *flags, "--out", tmp_path / "run"
        assert message in command("train", "distill", *given, code=2).err
        assert not (tmp_path / "run").exists()


def test_the_demo_needs_no_download(tmp_path, monkeypatch):
    write_demo = demo.write_demo

    def shortened(folder):
        data, settings, example = write_demo(folder)
        return data, settings | {"steps": 2, "probe": None}, example

    monkeypatch.setattr(demo, "write_demo", shortened)
    monkeypatch.setattr(demo, "_PACKAGES", ("email", "logging", "http"))
    done = command("demo", "distill", "--out", tmp_path, "--precision", "fp32")
    assert all(name in done.out for name in ("teacher", "model2vec", "TF-IDF", "latency_ms"))
    assert len(command("predict", tmp_path, done.err.split()[-1]).lines[0]["embedding"]) == 96


def test_the_report_sets_size_against_score_and_a_replay_names_lines(run, files):
    assert len(Page(run).paths("dots")) >= 4 and Page(run).texts["figcaption"][0] == "Size against score"
    places = replayed(run, 39)
    assert len(places) == 16
    assert all(re.fullmatch(rf"{files / 'corpus.txt'}, line \d+", place) for place in places)
