"""Jev's routes on a model that learned from tables, through the vendor's own client."""

import random

import pytest
from support.commands import command, write_jsonl
from support.encoders import tiny_bert
from support.serving import serving
from support.tables import FILLERS, TOPICS, WORDS
from typesafe_sdk import Choice, Noul, Score, TypeSafeAPIError, TypeSafeClient

import stoker
from stoker.kit.jev import read_answer, read_request, written_answer
from stoker.nn.encoders import PretrainedEncoder
from stoker.recipes.decide.jev.states import as_text

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
TASKS = """
[tasks]
topic = {data = "topic.jsonl", question = "What is it about?", choices = "choices.jsonl"}
refund = {data = "refund.jsonl", question = "Money back?", kind = "yes-no"}
urgency = {data = "urgency.jsonl", question = "How urgent?", levels = ["low", "middle", "high"]}
asks = {data = "asks.jsonl", kind = "yes-no"}
quiz = {data = "quiz.jsonl", question = "Which fits?", choices = "levels.txt"}
words = {data = "words.jsonl", kind = "several"}
churn = {data = "churn.jsonl", question = "Will they leave?", kind = "yes-no", numeric = ["customer.age"]}
"""
TOPIC = Choice(instructions="what is it about", criteria=dict.fromkeys(TOPICS))
ASKED = {0: "Is a card late?", 2: "Is a pin locked?"}
LEVELS = ["low", "middle", "high"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("jev"), random.Random(0)
    topics = chance.choices(range(3), k=40)
    texts = [" ".join([chance.choice([*TOPICS.values()][t]), *chance.choices(FILLERS, k=5)]) for t in topics]
    labels = {"topic": [*TOPICS], "refund": ["no", "yes", "no"], "urgency": LEVELS}
    for name, own in (labels | {"words": [["lost_card"], ["lost_card", "angry"], []]}).items():
        rows = [{"text": text, "label": own[topic]} for text, topic in zip(texts, topics, strict=True)]
        write_jsonl(folder / f"{name}.jsonl", rows)
    pairs = [(text, topic, asked) for text, topic in zip(texts, topics, strict=True) for asked in (0, 2)]
    rows = [{"text": text, "question": ASKED[asked], "label": topic == asked} for text, topic, asked in pairs]
    write_jsonl(folder / "asks.jsonl", rows)
    offers = [{"choices": [LEVELS[t], LEVELS[t - 1]], "label": LEVELS[t]} for t in topics]
    write_jsonl(
        folder / "quiz.jsonl", [own | {"text": text} for own, text in zip(offers, texts, strict=True)]
    )
    (folder / "levels.txt").write_text("\n".join(LEVELS))
    ages = chance.sample(range(18, 200), 40)
    rows = [{"customer": {"age": age}, "plan": "ab"[age % 2], "label": age > 90} for age in ages]
    write_jsonl(folder / "churn.jsonl", rows)
    described = [{"choice": name, "description": f"about {words[0]}"} for name, words in TOPICS.items()]
    write_jsonl(folder / "choices.jsonl", described)
    (folder / "tasks.toml").write_text(TASKS)
    flags = ["--encoder", tiny_bert(folder / "bert", WORDS), "--freeze-encoder", "--steps", 4]
    command("train", "decide", folder / "tasks.toml", *flags, "--out", folder / "tickets")
    return folder / "tickets"


@pytest.fixture(scope="module")
def client(run):
    with serving(run) as served, TypeSafeClient(api_key="any", base_url=served.url) as client:
        yield client


def test_each_type_gets_its_tasks_probabilities_from_one_encoding_of_the_state(run, client, monkeypatch):
    state, model, encoded = "my money " * 150, stoker.load(run), []  # long enough for the client to use zstd
    p = {task: model.predict([state], task=task)[0] for task in ("topic", "refund", "urgency", "words")}
    tokenize = PretrainedEncoder.tokenize
    monkeypatch.setattr(PretrainedEncoder, "tokenize", lambda e, t: encoded.extend(t) or tokenize(e, t))
    questions = {
        "topic": TOPIC,
        "refund": Noul(instructions="Money back?"),
        "urgency": Score(instructions="How urgent?", criteria=["Low", "Middle", "High"]),
        "lost": Noul(instructions="Lost card?"),
        "angry": Noul(instructions="angry"),
    }
    result = client.system_one(state, questions)
    assert result.raw_http_response.request.headers["content-encoding"] == "zstd"
    assert len(encoded) == 1 and result.model == "tickets" and result.request_id
    assert result.choices["topic"].choice == p["topic"]["choice"]
    assert result.choices["topic"].probabilities == pytest.approx(p["topic"]["probabilities"])
    assert result.nouls["refund"].noul == pytest.approx(p["refund"]["probabilities"]["yes"])
    assert result.scores["urgency"].score == pytest.approx(p["urgency"]["expected_level"])
    assert result.scores["urgency"].legend == {0: "Low", 1: "Middle", 2: "High"}
    assert result.nouls["lost"].noul == pytest.approx(p["words"]["probabilities"]["lost_card"])
    assert result.nouls["angry"].noul == pytest.approx(p["words"]["probabilities"]["angry"])


def test_some_of_the_choices_may_be_offered_in_the_clients_spelling(run, client):
    [line] = stoker.load(run).predict(["pin"], ["007", "card_arrival"], task="topic")
    question = Choice(instructions="What is it about?", criteria={"007": "About pin", "CARD_ARRIVAL": None})
    found = client.system_one("pin", {"q": question}).choices["q"].probabilities
    assert found == pytest.approx({name.upper(): p for name, p in line["probabilities"].items()})


def test_a_task_whose_rows_ask_gets_the_question(run, client):
    lines = stoker.load(run).predict([{"text": "pin", "question": own} for own in ASKED.values()])
    result = client.system_one("pin", {own: Noul(instructions=own) for own in ASKED.values()})
    found = [answer.noul for answer in result.nouls.values()]
    assert found == pytest.approx([line["probabilities"]["yes"] for line in lines]) and len({*found}) == 2


def test_a_task_whose_rows_had_their_own_choices_takes_new_ones(run, client):
    [line] = stoker.load(run).predict(["pin"], offers := {"low": None, "rain": "It pours"}, task="quiz")
    result = client.system_one("pin", {"q": Choice(instructions="Which fits?", criteria=offers)})
    assert result.choices["q"].probabilities == pytest.approx(line["probabilities"])


def test_a_nested_state_gives_its_columns_or_its_text_and_steers_nothing(run, client):
    model, steering = stoker.load(run), {"task": "refund", "choices": ["x", "y"], "question": "Why?"}
    record = {"customer": {"age": 30, "name": "Ann"}, "Plan": "a"}
    found = client.system_one(record | steering, {"q": Noul(instructions="Will they leave?")})
    assert found.nouls["q"].noul == pytest.approx(model.predict([record])[0]["probabilities"]["yes"])
    for state, text in (
        ({"text": "my pin"} | steering, "my pin"),
        ({"ticket": {"body": "my pin"}}, "my pin"),
        ([{"by": "me", "says": ["pin", 1, None]}], "by: me\nsays: pin\nsays: 1"),
    ):
        [line] = model.predict([text], task="topic")
        found = client.system_one(state, {"q": TOPIC}).choices["q"].probabilities
        assert found == pytest.approx(line["probabilities"])


@pytest.mark.parametrize(
    ("question", "words"),
    [
        (Choice(instructions="What is it not about?", criteria=TOPIC.criteria), "What is it about?"),
        (Noul(instructions="What is it about?"), "not trained for this question"),
        (Noul(instructions="Is it raining?"), "not trained for this question"),
        (Noul(criteria={"true": "Money back?"}), "not trained for this question"),
        (Choice(criteria={"007": None, "NA": None}), "not trained for this question"),
        (Choice(instructions=TOPIC.instructions, criteria={"007": None, "rain": None}), 'choice "rain"'),
        (Choice(instructions=TOPIC.instructions, criteria={"007": "A spy", "NA": None}), "about pin"),
        (Choice(instructions=TOPIC.instructions, criteria={"na": None, "NA": None}), "must differ"),
        (Choice(instructions="Which fits?", criteria={"0": None, "rain": None}), "number of a choice"),
        (Score(instructions="How urgent?", criteria=LEVELS[::-1]), "low, middle, high"),
        (Score(instructions="How urgent?", criteria=LEVELS[:2]), "low, middle, high"),
        (Noul(instructions="Will they leave?"), "customer.age"),
        ({"type": "box", "instructions": "The card"}, "choice, noul or score"),
        ({"type": "noul", "instructions": "Money back?", "negate": True}, "not supported"),
        ({"type": "choice", "criteria": ["007"]}, "needs an object"),
    ],
)
def test_what_the_model_was_not_trained_for_is_refused(client, question, words):
    with pytest.raises(TypeSafeAPIError, match=r"422 questions\.bad") as caught:
        client.system_one("my pin", {"good": TOPIC, "bad": question})
    assert words in str(caught.value)


def test_an_answer_says_when_the_model_abstains(client):
    for state, abstains in ((" ", True), ("my pin", False)):
        result = client.system_one(state, {"q": Score(criteria=LEVELS)})
        assert result.raw_http_response.json()["answers"]["q"]["abstain"] is abstains


def test_the_model_is_listed_with_its_questions(client):
    [model] = client.models.list().models
    assert model.name == "tickets" and 'the score "How urgent?"' in model.description


def test_answers_are_written_as_in_the_vendors_example():
    levels = ["none", "slight", "serious", "total"]
    questions = {
        "desk": {"type": "choice", "criteria": {"repairs": "Faulty goods", "delivery": None}},
        "harm": {"type": "score", "criteria": levels},
        "lone": {"type": "score", "criteria": levels[:1]},
    }
    desk, harm, lone = read_request({"model": "", "state": "", "questions": questions}).questions.values()
    assert written_answer(desk, {"repairs": 0.9, "delivery": 0.1})["confidence"] == pytest.approx(0.8)
    answer = written_answer(harm, p := {"0": 0.1, "1": 0.6, "2": 0.2, "3": 0.1})
    assert (answer["score"], answer["confidence"]) == pytest.approx((1.3, 0.5))
    assert read_answer(harm, answer) == pytest.approx(p)
    assert written_answer(lone, {"0": 1.0})["confidence"] == 1
    for bad in ({"4": 1}, {"0": -1}, {"0": "1"}, {"0": 0}, None):
        assert read_answer(harm, answer | {"probabilities": bad}) is None


def test_what_stored_models_depend_on_stays():
    body = {"model": "", "state": "", "questions": {"q": {"type": "noul", "instructions": "Hurt?"}}}
    assert read_request(body).questions["q"].digest == "1893733882bcb95f"
    assert as_text({"b": [1.5, {"c": True}], "a": "é"}) == "a: é\nb: 1.5\nb.c: true"
