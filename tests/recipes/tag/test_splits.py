import random
import unicodedata

import pytest
from support.commands import write_jsonl

from stoker import InputError
from stoker.kit.lineage import Lineage
from stoker.recipes.tag.config import Config
from stoker.recipes.tag.data.prepare import read_corpus, read_for_evaluation


def rows(numbers, **more):
    return [{"text": f"café number {n}", "spans": [[0, 4, "a"]], **more} for n in numbers]


@pytest.fixture
def corpus(tmp_path):
    def read(train, after=(), known=(), name="train.jsonl", **given):
        paths = {split: write_jsonl(tmp_path / f"{split}.jsonl", own) for split, own in given.items()}
        ancestors = Lineage(tuple(one.trained for one in after))
        return read_corpus(write_jsonl(tmp_path / name, train), Config(**paths), ancestors, print, known)

    return read


def texts(corpus, split):
    return {document.text for document in corpus.splits[split]}


def test_a_text_keeps_its_side_whatever_its_place_its_id_its_spans_and_its_file(corpus):
    first = corpus([row | {"id": n} for n, row in enumerate(rows(range(300)))])
    again = rows(random.Random(0).sample(range(325), 325), spans=[[5, 11, "b"]])
    second = corpus([row | {"id": n} for n, row in enumerate(again)], name="other.jsonl")
    assert 15 <= len(texts(first, "val")) <= 60
    assert texts(first, "val") <= texts(second, "val") and texts(first, "train") <= texts(second, "train")


def test_a_renamed_file_of_documents_has_the_same_split_and_fingerprint(tmp_path):
    found = []
    for name, top in (("a.conll", ""), ("b.conll", "\n\n")):
        documents = (f"-DOCSTART- O\n\nAnna B-a\nsaid O\n{n} O\n\nand O\n{n} O\n\n" for n in range(40))
        (tmp_path / name).write_text(top + "".join(documents))
        splits = read_corpus(tmp_path / name, Config(), Lineage(), print).splits
        found.append({name: split.fingerprint for name, split in splits.items()})
    assert found[0] == found[1]


def test_an_article_stays_together_and_rare_spans_are_on_both_sides(corpus):
    parts = [{"id": n % 30, "text": f"part {n}", "spans": [[0, 4, "a"]] * (n % 30 < 2)} for n in range(120)]
    train, val = (list(split) for split in corpus(parts).splits.values())
    assert len(train) + len(val) == 120
    assert not {d.id for d in train} & {d.id for d in val}
    assert any(d.spans for d in train) and any(d.spans for d in val)


def test_texts_that_recur_stay_on_one_side_and_all_their_copies_train(corpus):
    found = corpus([row | {"id": n // 2} for n, row in enumerate(rows(n * 7 % 41 for n in range(400)))])
    assert not texts(found, "train") & texts(found, "val")
    assert len(found.splits["train"].chosen) > 250


def test_copies_of_given_texts_do_not_train_however_they_are_spelt(corpus):
    spelt = [
        {"text": unicodedata.normalize("NFD", f" CAFÉ  number {n}"), "spans": [[1, 6, "a"]], "id": n}
        for n in range(10)
    ]
    tokens = [{"tokens": ["café", "number", str(n)], "tags": ["B-a", "O", "O"]} for n in range(8, 20)]
    found = corpus(rows(range(50)), val=spelt, test=tokens)
    assert texts(found, "train") == {row["text"] for row in rows(range(20, 50))}
    assert [len(found.splits[name].chosen) for name in ("val", "test")] == [8, 12]
    held_out = corpus(rows(range(200)), test=rows(range(100)))
    assert texts(held_out, "train") | texts(held_out, "val") == {row["text"] for row in rows(range(100, 200))}
    with pytest.raises(InputError, match=r"no training text .* Pass --val with other texts"):
        corpus(rows(range(50)), val=rows(range(50)))


def article(number, edit=""):
    paragraphs = [f"text {number} begins{edit}", f"text {number} goes on", f"text {number} ends"]
    return {"text": "\n\n".join([*paragraphs, "All rights are reserved. " * 9]), "spans": [[0, 4, "a"]]}


def test_an_edited_article_is_a_copy_and_one_with_the_same_footer_is_not(corpus):
    found = corpus(map(article, range(50)), val=[article(0, " anew"), article(50)])
    assert texts(found, "train") == {article(n)["text"] for n in range(1, 50)}
    assert len(texts(found, "val")) == 2


def test_an_article_that_holds_a_test_text_does_not_train(corpus):
    test = [{"text": "text 0 goes on", "spans": [[0, 4, "a"]]}]
    found = corpus(map(article, range(9)), val=rows([0]), test=test)
    assert texts(found, "train") == {article(n)["text"] for n in range(1, 9)}


def test_no_run_is_scored_on_what_its_ancestors_trained_on(corpus, tmp_path):
    grandparent = corpus(rows(range(100)), val=rows([1000]))
    parent = corpus(rows(range(100, 200)), [grandparent])
    seen = texts(grandparent, "train") | texts(parent, "train")
    child = corpus(rows(range(400)), [grandparent, parent], test=rows([0, 1, 2000]))
    assert not seen & texts(child, "val")
    assert texts(child, "test") == {"café number 2000"}
    with pytest.raises(InputError, match="may have trained on"):
        corpus(rows(range(100)), [grandparent])
    with pytest.raises(InputError, match="Pass --val with texts that it never saw"):
        corpus(rows(range(400)), [grandparent], val=rows([5]))
    lineage = Lineage((grandparent.trained, parent.trained))
    scored = read_for_evaluation(
        write_jsonl(tmp_path / "a", rows(range(210))), Config(), ["a"], lineage, print
    )
    assert {d.text for d in scored} == {row["text"] for row in rows(range(210))} - seen


def test_spellings_of_a_label_are_one_and_show_the_commonest_or_the_parents(corpus):
    spelt = ["PER", "PER ", "per", "1", "1.0", 1.0, "007", "7"]
    train = [row | {"spans": [[0, 4, spelt[n % 8]]]} for n, row in enumerate(rows(range(80)))]
    assert corpus(train).labels == ["007", "1.0", "7", "PER"]
    assert corpus(train, known=["Per", "other"]).labels == ["007", "1.0", "7", "Per"]


def test_tags_with_their_role_last_are_refused(corpus):
    with pytest.raises(InputError, match="Write such tags as B-PER and I-PER"):
        corpus([{"tokens": ["Anna", "Berg"], "tags": ["PER_B", "PER_I"]}])


def test_scores_after_a_model_without_a_record_say_what_they_rest_on(tmp_path):
    train, val = (write_jsonl(tmp_path / f"{n}.jsonl", rows([n])) for n in range(2))
    for ancestors, count in ((Lineage(), 0), (Lineage(({},)), 1)):
        read_corpus(train, Config(val=val), ancestors, (notes := []).append)
        assert sum("no full record" in note for note in notes) == count
