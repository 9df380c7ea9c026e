"""From an upstream's logged answers to a model that stands in for it."""

import gzip
import json
import random
import stat

import pytest
from support.commands import command
from support.encoders import tiny_bert
from support.serving import REFUND, TOPIC, URGENCY, Upstream, serving, states, upstream_answer, verdicts
from support.tables import WORDS
from typesafe_sdk import TypeSafeClient

from stoker.errors import InputError, StokerWarning
from stoker.kit.jev import read_answer, read_request
from stoker.kit.jev_log import Log, read_log
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.data.tasks import read_tasks
from stoker.recipes.decide.predict import Predictor
from stoker.serve import stand_in
from stoker.serve.agreement import TaskRecord

QUESTIONS = {"topic": TOPIC, "refund": REFUND, "urgency": URGENCY}
OTHER = {"type": "noul", "instructions": "Is it raining?"}
EASY = "refund money my the is help why today"


def write_log(path, texts, questions, unsure=()):
    log = Log(path)
    for text in texts:
        request = read_request(body := {"model": "jev-latest", "state": text, "questions": questions})
        given = {name: upstream_answer(own, verdicts(text, own)) for name, own in questions.items()}
        log.add(body, request, {n: read_answer(request.questions[n], given[n]) for n in given}, unsure)
    log.close()
    return path


def rows_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture
def upstream():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    log = write_log(folder / "log.jsonl", states(600), QUESTIONS)
    flags = ["--encoder", tiny_bert(folder / "bert", WORDS), "--freeze-encoder", "--steps", 600]
    command("train", "decide", log, *flags, "--out", folder / "local")
    return folder / "local"


def standing_in(run, upstream, *flags):
    return serving(run, "--upstream", upstream.url, "--max-error", 0.1, *flags)


def test_requests_pass_through_and_are_logged_privately_without_the_key(upstream, tmp_path, capsys):
    log = tmp_path / "logs" / "jev.jsonl"
    with serving("--upstream", upstream.url, "--log", log) as served:
        with TypeSafeClient(api_key="sk-secret", base_url=served.url) as client:
            result = client.system_one({"mail": EASY * 40}, QUESTIONS)
            assert result.request_id == "theirs" and client.models.list().models[0].name == "jev"
        assert result.raw_http_response.json() == upstream.usual_reply(*upstream.seen[0][1:])[2]
        [entry] = read_log(log, pytest.fail)  # while the server still has it open
        stats = served("/stats").body.decode()
    assert entry.request.state == {"mail": EASY * 40}
    assert entry.answers["urgency"] == pytest.approx({"0": 0.05, "1": 0.9, "2": 0.05})
    assert stat.S_IMODE(log.stat().st_mode) == 0o600
    assert [headers["authorization"] for _, headers, _ in upstream.seen] == ["Bearer sk-secret"] * 2
    assert upstream.seen[-1][1]["cookie"] is None
    assert "secret" not in log.read_text() + stats + capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "sent"), [([], None), (["--upstream-key-env", "THEIRS"], "Bearer sk-theirs")]
)
def test_the_servers_key_stays_here_and_the_upstreams_is_not_shown(upstream, monkeypatch, flags, sent):
    monkeypatch.setenv("OURS", "sk-ours")
    monkeypatch.setenv("THEIRS", "sk-theirs")
    upstream.reply = lambda headers, _: (401, {}, {"detail": f"Wrong key: {headers['authorization']}"})
    with serving("--upstream", upstream.url, "--key-env", "OURS", *flags) as client:
        reply = client.ask(EASY, headers={"authorization": "Bearer sk-ours", "cookie": "a=1"}, q=TOPIC)
    [(_, headers, _)] = upstream.seen
    assert headers["authorization"] == sent and headers["cookie"] is None
    assert reply.status == 401 and b"Wrong key" in reply.body and b"sk-" not in reply.body


def test_the_upstreams_failures_reach_the_client_and_not_the_log(upstream, tmp_path):
    with serving("--upstream", upstream.url, "--log", tmp_path / "log") as client:
        for status, headers, content, ours in (
            (307, {"location": f"{upstream.url}/elsewhere"}, {}, 502),
            (200, {}, b"<html>", 502),
            (200, {}, {"answers": {"q": {"type": "choice", "probabilities": {"other": 1}}}}, 200),
            (429, {"retry-after-ms": "5"}, {"detail": "slow down"}, 429),
        ):
            upstream.reply = lambda *_, given=(status, headers, content): given
            reply = client.ask(EASY, q=TOPIC)
            assert reply.status == ours and reply.headers["location"] is None
        assert reply.headers["retry-after-ms"] == "5" and reply.json == content
        form = "multipart/form-data; boundary=x"
        assert client("/v1/systemone", b"--x", content_type=form).status == 429
        assert (upstream.seen[-1][1]["content-type"], upstream.seen[-1][2]) == (form, b"--x")
        upstream.reply = lambda *_: 1 / 0  # it hangs up
        assert client.ask(EASY, q=TOPIC).status == 502
    assert {path for path, _, _ in upstream.seen} == {"/v1/systemone"} and not (tmp_path / "log").read_bytes()


def test_a_full_disk_stops_the_log_and_not_the_answers(upstream, tmp_path, monkeypatch, capsys):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(stand_in.Log, "add", full)
    with serving("--upstream", upstream.url, "--log", tmp_path / "log") as client:
        assert [client.ask(EASY, q=TOPIC).status for _ in range(2)] == [200, 200]
        assert client("/stats").json["not_logged"] == 2
    assert capsys.readouterr().err.count("No space left") == 1


def test_another_file_is_not_taken_for_the_log(upstream, tmp_path):
    (file := tmp_path / "data.jsonl").write_text('{"text": "mine"}\n')
    error = command("serve", "--upstream", upstream.url, "--log", file, "--port", 0, code=2).err
    assert "not such a log" in error and file.read_text() == '{"text": "mine"}\n'


def test_a_torn_line_costs_only_itself_even_after_a_restart(tmp_path):
    log, texts = tmp_path / "log.jsonl", list(states(62))
    for part in (texts[:31], texts[31:]):
        write_log(log, part, {"q": TOPIC})
        log.write_bytes(log.read_bytes()[:-20])
    (packed := tmp_path / "log.jsonl.gz").write_bytes(gzip.compress(log.read_bytes()))
    for path in (log, packed):
        with pytest.warns(StokerWarning, match="2 lines are incomplete .* line 31"):
            [task] = read_tasks(path, Config()).values()
        rows = rows_of(task.data) + rows_of(task.val)
        assert sorted(row["state"] for row in rows) == sorted(texts[:30] + texts[31:-1])
        assert all(
            list(row["label"].values()) == pytest.approx(verdicts(row["state"], TOPIC)) for row in rows
        )


def test_each_recurring_question_is_a_task_validated_on_a_fair_sample(tmp_path):
    log, reordered = tmp_path / "log.jsonl", TOPIC | {"criteria": dict(reversed(TOPIC["criteria"].items()))}
    with pytest.raises(InputError, match="fewer than 30 times"):
        read_tasks(write_log(log, states(20), {"a": TOPIC, "b": OTHER}), Config())
    write_log(log, states(20, seed=1), {"c": reordered})
    write_log(log, [f"unsure {n}" for n in range(100)], {"a": TOPIC}, unsure=["a"])
    write_log(log, ["refund"] * 30, {"same": REFUND})
    later = write_log(tmp_path / "later.jsonl", states(5, seed=2), {"a": TOPIC})
    with pytest.warns(StokerWarning, match="1 questions always had the same answer; 1 questions were asked"):
        [(name, task)] = read_tasks(log, Config(test=later)).items()
    validation = [row["state"] for row in rows_of(task.val)]
    assert name.startswith("what_is_it_about-") and 100 < len(rows_of(task.data)) < 140
    assert validation and not any("unsure" in state for state in validation)
    assert len(rows_of(task.test)) == 5
    with pytest.raises(InputError, match="Drop --none"):
        read_tasks(log, Config(none="other"))


def test_a_popular_state_is_learnt_and_weighs_its_share_and_a_retried_one_counts_once(tmp_path):
    once = [f"{state} {number}" for number, state in enumerate(states(400))]
    for name, texts, share in (("retried", once * 2, 0), ("popular", once * 2 + [EASY] * 800, 0.5)):
        [task] = read_tasks(write_log(tmp_path / name, texts, {"q": TOPIC}), Config()).values()
        training, validation = ([row["state"] for row in rows_of(file)] for file in (task.data, task.val))
        assert {*training} & {*validation} == ({EASY} if share else set())
        assert validation.count(EASY) / len(validation) == pytest.approx(share, abs=0.1)
        assert len({*validation} - {EASY}) == len(validation) - validation.count(EASY) > 40
        assert task.repeats == ("real" if share else "copies")


def test_most_requests_are_answered_locally_within_the_bound(run, upstream, capsys):
    with standing_in(run, upstream, "--spot-check", 0.2) as client:
        client.server.app.stand_in._chance.seed(0)
        replies = {state: client.ask(state, q=TOPIC).json for state in states(150, seed=1)}
        stats = client("/stats").json
    local = {state: reply["answers"]["q"] for state, reply in replies.items() if reply["model"] == "local"}
    theirs = {state: upstream_answer(TOPIC, verdicts(state, TOPIC)) for state in local}
    assert sum(local[state]["choice"] != theirs[state]["choice"] for state in local) <= 0.1 * len(local)
    assert stats["answered_locally"] == len(local) == 150 - len(upstream.seen) > 90
    assert stats["coverage"] == len(local) / 150 and 15 < stats["spot_checks"] < 45
    assert stats["interval"][0] <= stats["disagreement"] < stats["interval"][1]
    assert f"of {stats['spot_checks']} spot checks disagreed" in capsys.readouterr().err


def test_only_what_was_logged_is_answered_and_only_the_rest_is_forwarded(run, upstream, tmp_path):
    changed = {
        "wording": TOPIC | {"instructions": "What is it about ?"},
        "fewer": TOPIC | {"criteria": {"007": None, "NA": None}},
        "described": TOPIC | {"criteria": TOPIC["criteria"] | {"007": "A spy"}},
        "outcome": REFUND | {"criteria": {"false": "They want a refund"}},
        "levels": URGENCY | {"criteria": URGENCY["criteria"][::-1]},
    }
    with standing_in(run, upstream, "--spot-check", 0, "--log", tmp_path / "log") as served:
        with TypeSafeClient(api_key="any", base_url=served.url) as client:
            result = client.system_one(EASY, QUESTIONS | changed)
        assert json.loads(upstream.seen[0][2])["questions"] == changed
        assert list(result.answers) == [*QUESTIONS, *changed] and result.request_id == "theirs"
        assert (result.choices["topic"].choice, round(result.scores["urgency"].score)) == ("NA", 1)
        assert 0.7 < result.nouls["refund"].noul != 0.9
        assert served.ask(EASY, "jev-next", q=TOPIC).json["model"] == "jev"
        assert served.ask("", q=TOPIC).json["model"] == "jev"
        assert served.ask(EASY, q=TOPIC).json["model"] == "local"
    entries = list(read_log(tmp_path / "log", pytest.fail))
    assert [(list(e.answers), e.unsure) for e in entries] == [([*changed], []), (["q"], []), (["q"], ["q"])]
    with serving(run) as alone:
        assert alone.ask(EASY, "local", **QUESTIONS).status == 200
        assert {alone.ask(EASY, q=question).status for question in changed.values()} == {422}


def test_a_fault_of_the_model_costs_no_answer(run, upstream, monkeypatch, capsys):
    monkeypatch.setattr(Predictor, "predict", lambda *_, **__: 1 / 0)
    with standing_in(run, upstream) as client:
        assert client.ask(EASY, q=TOPIC).json["model"] == "jev"
        assert client("/predict", {"inputs": [EASY]}).status == 500
    assert capsys.readouterr().err.count("ZeroDivisionError") == 2


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_too_little_evidence_forwards_everything(run, upstream, capsys):
    with serving(run, "--upstream", upstream.url, "--max-error", 0.001) as client:
        assert client.ask(EASY, **QUESTIONS).json["model"] == "jev"
    assert capsys.readouterr().err.count("abstains on every row") == 3


def test_a_changed_upstream_suspends_the_task_and_a_failing_one_does_not(run, upstream, capsys):
    with standing_in(run, upstream, "--spot-check", 1) as client:
        upstream.reply = lambda *_: (529, {}, {})
        assert client.ask(EASY, q=TOPIC).json["model"] == "local"
        upstream.reply, upstream.verdicts = None, lambda *_: [0.0, 0.0, 1.0]
        assert {client.ask(EASY, q=TOPIC).json["answers"]["q"]["choice"] for _ in range(17)} == {"007"}
        client.server.app.stand_in._spot_check = 0
        assert client.ask(EASY, q=TOPIC).json["model"] == "jev"
        assert client.ask(EASY, q=REFUND).json["model"] == "local"
        [task] = (task for task in client("/stats").json["tasks"].values() if task["suspended"])
    assert task["disagreed"] == task["spot_checks"] == 17
    assert capsys.readouterr().err.count("forwarded from now on") == 1


def test_a_long_good_past_neither_suspends_a_task_nor_hides_a_change():
    chance, record, ours = random.Random(0), TaskRecord(0.02), {"a": 1, "b": 0}
    for rate, checks, suspended in ((0.02, 20_000, False), (0.1, 600, True)):
        for _ in range(checks):
            record.check(ours, {"a": 0, "b": 1} if chance.random() < rate else ours)
        assert record.suspended is suspended
