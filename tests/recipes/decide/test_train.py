import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.commands import as_program, command, write_csv
from support.encoders import tiny_bert
from support.processes import Process
from support.tables import TOPICS, WORDS, customers, tickets
from support.toy import assert_identical, checkpoints, events, summary

import stoker
from stoker.nn.encoders import PretrainedEncoder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name, write in (("tickets", tickets), ("customers", customers)):
        write(folder / f"{name}.csv", 500)
        write(folder / f"{name}-test.csv", 100, seed=1)
    tiny_bert(folder / "bert", WORDS, dtype=torch.float16)  # as many on the hub are stored
    return folder


def arguments(files, kind):
    name = "customers" if kind == "records" else "tickets"
    flags = {
        "records": ["--steps", 300],
        "bytes": ["--encoder", "bytes", "--steps", 80, "--no-lexical"],
        "tuned": ["--encoder", files / "bert", "--steps", 60, "--encoder-lr", 1e-3],
        "frozen": ["--encoder", files / "bert", "--steps", 150, "--freeze-encoder"],
    }
    return ["train", "decide", files / f"{name}.csv", "--test", files / f"{name}-test.csv", *flags[kind]]


@pytest.fixture(scope="module")
def trained(files):
    def run_of(kind):
        if not (files / kind).exists():
            command(*arguments(files, kind), "--out", files / kind)
        return files / kind

    return run_of


every_kind = pytest.mark.parametrize("kind", ["records", "bytes", "tuned", "frozen"])


@every_kind
def test_it_learns_and_the_saved_model_scores_as_the_summary_says(files, trained, tmp_path, kind):
    found = summary(trained(kind))
    assert found["metrics"]["accuracy"] >= 0.93
    assert events(trained(kind), "train")[-1]["terms"]["accuracy"] > 0.8
    assert found["scored_on"] == {"split": "test", "rows": 100, "unit": "rows", "unknown_answers": 0}
    assert list(found["baselines"]) == [
        "gradient boosting" if kind == "records" else "TF-IDF with logistic regression"
    ]
    trees = {"without trees"} if kind == "records" else set()
    assert set(found["variants"]) - {"without n-grams"} == {"before temperature", "isotonic instead", *trees}
    assert ("without n-grams" in found["variants"]) == (len(found["stages"]) == 2)
    shutil.copytree(trained(kind) / "model", tmp_path / "moved")
    scored = json.loads(command("evaluate", tmp_path / "moved", arguments(files, kind)[4], "--json").out)
    assert scored["metrics"] == pytest.approx(found["metrics"], abs=1e-6)


@every_kind
def test_killed_and_resumed_the_recipe_gives_an_identical_model(files, trained, tmp_path, kind):
    run = tmp_path / "run"
    command(*arguments(files, kind), "--out", run, "--stop-after", "3 steps", code=75)
    process = Process(as_program, "resume", run, "--checkpoint-every", 1, "--workers", 1)
    process.until(lambda: any(int(path.name[:6]) > 25 for path in checkpoints(run)))
    assert process.kill() == -signal.SIGKILL
    command(*arguments(files, kind), "--out", run)
    assert_identical(run, trained(kind))
    assert summary(run)["metrics"] == summary(trained(kind))["metrics"]


def test_labels_stay_text_and_answers_come_in_input_order(trained, tmp_path):
    texts = ["my card delivery", "refund my money", "pin locked", "where is the card post"] * 200
    answers = command("predict", trained("tuned"), write_csv(tmp_path / "a.csv", ["Text"], zip(texts))).lines
    assert [answer["choice"] for answer in answers] == ["card_arrival", "NA", "007", "card_arrival"] * 200
    assert list(answers[0]) == ["row", "choice", "probabilities", "abstain"]
    assert answers[0]["probabilities"].keys() == TOPICS.keys()
    assert sum(answers[0]["probabilities"].values()) == pytest.approx(1)
    alone = stoker.load(trained("tuned")).predict(texts[1:2])[0]
    assert alone["probabilities"] == pytest.approx(answers[1]["probabilities"], abs=1e-5)


def test_choices_are_given_at_run_time_in_any_order(trained):
    model, text = stoker.load(trained("tuned")), ["help my card refund"]
    full = model.predict(text)[0]["probabilities"]
    subset = model.predict(text, choices=["007", "NA"])[0]["probabilities"]
    assert subset["NA"] == pytest.approx(full["NA"] / (full["NA"] + full["007"]))
    offers = ["NA", "a new choice", "007"]
    [own] = model.predict([{"text": text[0], "choices": offers}])
    assert own["probabilities"].keys() == set(offers)
    assert model.predict(text, choices=offers[::-1]) == [own]


def test_a_model_of_one_question_abstains_on_any_other_and_encodes_a_text_once(trained, monkeypatch):
    model, read, forward = stoker.load(trained("tuned")), [], PretrainedEncoder.forward
    monkeypatch.setattr(
        PretrainedEncoder,
        "forward",
        lambda self, tokens: read.extend(tokens.lengths) or forward(self, tokens),
    )
    rows = [{"text": "refund my money", "question": asked} for asked in (None, "Label?", "Is it urgent?")]
    lines = model.predict(rows * 200)
    assert [(line["abstain"], "unseen_question" in line) for line in lines[:3]] == [(0, 0), (0, 0), (1, 1)]
    assert len(read) == 1


def test_records_with_gaps_and_unseen_categories_are_answered(trained):
    rows = [
        {"income": None, "plan": "gold"},
        {"income": 8000, "plan": "new"},
        {"income": 1500, "plan": "BASIC"},
    ]
    model = stoker.load(trained("records"))
    assert [answer["choice"] for answer in model.predict(rows)] == ["yes", "no", "yes"]
    with pytest.raises(stoker.InputError, match='no column "plan"'):
        model.predict([{"income": 1}])


def test_a_frozen_encoder_reads_each_distinct_text_once_and_does_not_change(files, tmp_path, monkeypatch):
    read, forward = [], PretrainedEncoder.forward
    monkeypatch.setattr(
        PretrainedEncoder,
        "forward",
        lambda self, tokens: read.extend(tokens.lengths) or forward(self, tokens),
    )
    rows = [
        [f"{word} {other}", label] for label, words in TOPICS.items() for word in words for other in WORDS
    ]
    table = write_csv(tmp_path / "a.csv", ["text", "label"], rows * 5)
    flags = ["--encoder", files / "bert", "--freeze-encoder", "--steps", 100, "--stop-after", "99 steps"]
    command("train", "decide", table, *flags, "--out", tmp_path / "run", code=75)
    assert len(rows) <= len(read) <= len(rows) + 3 * 17 + 1  # the choices start from 16 examples each
    name = "encoder.layer.0.output.dense.weight"
    stored = load_file(files / "bert" / "model.safetensors")[name].float()
    assert torch.equal(stoker.read_weights(tmp_path / "run")[f"encoder.network.{name}"], stored)


def test_init_takes_over_what_another_run_learnt_though_the_choices_differ(files, trained, tmp_path):
    table = tmp_path / "a.csv"
    table.write_text((files / "customers.csv").read_text() + "x,1,basic,maybe\n")
    flags = ["--steps", 1, "--lr", 0, "--init", trained("records"), "--out", tmp_path / "run"]
    command("train", "decide", table, *flags)
    answers = stoker.load(tmp_path / "run").predict(
        [{"income": None, "plan": "gold"}, {"income": 8000, "plan": "plus"}], choices=["yes", "no"]
    )
    assert [answer["choice"] for answer in answers] == ["yes", "no"]


def test_after_init_a_new_choice_has_n_grams_of_its_own(files, trained, tmp_path):
    table = tmp_path / "a.csv"
    table.write_text((files / "tickets.csv").read_text() + "help today,A new one\n" * 3)
    command(
        "train",
        "decide",
        table,
        "--encoder",
        files / "bert",
        "--steps",
        2,
        "--init",
        trained("tuned"),
        "--out",
        tmp_path / "run",
    )
    assert (
        torch.linalg.matrix_rank(stoker.read_weights(tmp_path / "run")["words.of_main.choices.weight"]) == 4
    )


def test_an_encoder_whose_weights_do_not_load_is_refused(files, tmp_path):
    file = shutil.copytree(files / "bert", tmp_path / "bert") / "model.safetensors"
    save_file({f"backbone.{name}": tensor.clone() for name, tensor in load_file(file).items()}, file)
    flags = ["--encoder", tmp_path / "bert", "--out", tmp_path / "run"]
    assert "would be random" in command("train", "decide", files / "tickets.csv", *flags, code=2).err


def test_a_numeric_column_without_a_value_trains(tmp_path):
    table = write_csv(tmp_path / "a.csv", ["a", "b", "label"], [[n % 7, "", n % 2] for n in range(50)])
    command("train", "decide", table, "--numeric", "b", "--steps", 2, "--out", tmp_path / "run")
    assert "gradient boosting" in summary(tmp_path / "run")["baselines"]


def test_predict_counts_the_texts_that_it_cut(trained, tmp_path):
    table = write_csv(tmp_path / "a.csv", ["text"], [["card " * 500], ["card"]])
    assert "1 texts were cut" in command("predict", trained("tuned"), table).err


def test_steps_are_the_total_over_the_stages(trained):
    stages = [event["stage"] for event in events(trained("tuned"), "train")]
    assert (len(stages), set(stages)) == (60, {"words", "main"})


def test_the_default_encoder_knows_choices_by_their_text(files, tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "config.json", etag_timeout=5)
    except Exception as error:
        pytest.skip(f"the model hub is out of reach: {type(error).__name__}")
    command("train", "decide", tickets(tmp_path / "a.csv", 30), "--steps", 3, "--out", tmp_path / "run")
    [answer] = stoker.load(tmp_path / "run").predict(
        ["will it rain tomorrow"], ["cooking", "weather", "music"]
    )
    assert answer["choice"] == "weather"
