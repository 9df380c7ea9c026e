"""Small tables whose answers can be learnt."""

import random

from stoker.recipes.decide.data.prepare import prepare_all
from stoker.recipes.decide.data.splits.origin import Origin
from stoker.recipes.decide.data.tasks import read_tasks
from support.commands import write_csv

TOPICS = {
    "card_arrival": ["card", "post", "arrive", "delivery"],
    "NA": ["refund", "money", "back", "return"],
    "007": ["pin", "code", "locked", "secret"],
}
FILLERS = ["my", "the", "please", "where", "is", "help", "today", "why"]
WORDS = [*FILLERS, *(word for words in TOPICS.values() for word in words)]


def prepare(path, config):
    [spec] = read_tasks(path, config).values()
    return prepare_task(spec)


def prepare_task(spec, teacher=None):
    return prepare_all({"": spec}, {"": teacher}, {"": Origin()})[""]


def tickets(path, count, seed=0):
    chance, rows = random.Random(seed), []
    for _ in range(count):
        label = chance.choice(list(TOPICS))
        words = chance.sample(TOPICS[label], 2) + chance.choices(FILLERS, k=chance.randint(1, 9))
        rows.append([" ".join(chance.sample(words, len(words))), label])
    return write_csv(path, ["text", "label"], rows)


def customers(path, count, seed=0):
    """A customer leaves if the income is missing, or low on the basic plan."""
    chance, rows = random.Random(seed), []
    for number in range(count):
        income = "" if chance.random() < 0.15 else round(chance.uniform(1000, 9000), 2)
        plan = chance.choice(["basic", "plus", "gold"])
        leaves = income == "" or (plan == "basic" and income < 5000)
        rows.append([f"c{number}", income, plan, "yes" if leaves else "no"])
    return write_csv(path, ["customer_id", "income", "plan", "label"], rows)
