import gzip
import json
import sys
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import write_csv
from tokenizers import Tokenizer, models

from stoker.errors import InputError
from stoker.inputs.cache import key_of
from stoker.kit.lineage import Lineage
from stoker.recipes.distill.config import Config
from stoker.recipes.distill.data import format1, prepare, splits
from stoker.recipes.distill.data.prepare import Rows
from stoker.recipes.distill.data.reading import Reader
from stoker.recipes.distill.data.sources import Source, sources_of
from stoker.recipes.distill.data.variants import Variants
from stoker.recipes.distill.data.vocabulary import Vocabulary
from stoker.recipes.distill.data.windows import Windower, passages

TEXTS = ['"Quoted", at the start', "바다 near café", "{not json", "007"]
every_kind = pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])


def read(path, *fields):
    return [text for source in sources_of(path, fields) for text in Reader(source, None).texts()]


def write(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_every_form_gives_the_same_texts(tmp_path):
    lines, records = "\n\n".join(TEXTS), [{"id": n, "Text": text} for n, text in enumerate(TEXTS)]
    write(tmp_path / "plain.txt", lines)
    (tmp_path / "windows.txt").write_bytes(lines.replace("\n", "\r\n").encode("utf-16"))
    (tmp_path / "packed.txt.gz").write_bytes(gzip.compress(lines.encode()))
    write_csv(tmp_path / "table.csv", ["id", "TEXT"], enumerate(TEXTS))
    write(tmp_path / "exported.txt", "text\tid\n" + "".join(f"{text}\t1\n" for text in TEXTS))
    write(tmp_path / "rows.jsonl", json_lines(records))
    write(tmp_path / "strings.json", json.dumps(TEXTS))
    write(tmp_path / "wrapped.json", json.dumps({"version": 1, "data": records}))
    write(tmp_path / "array.json", json.dumps(records, indent=1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "rows.parquet")
    files = list(tmp_path.iterdir())
    assert {file.name: read(file) for file in files} == {file.name: TEXTS for file in files}
    write(tmp_path / "empty.txt", "\n")
    for name in ("script.py", "README.md", "dataset_info.json"):
        write(tmp_path / name, '{"about": "it"}')
    assert read(tmp_path) == TEXTS * len(files)


def test_prose_that_begins_like_a_header_is_no_table(tmp_path):
    lines = ["Images, text, and sound", "are what it reads.", "It does so well, mostly."]
    assert read(write(tmp_path / "a.txt", "\n".join(lines))) == lines


@pytest.mark.parametrize("title", ["", "Export of May\n\n"])
@pytest.mark.parametrize("mark", ["\t", ",", ";", ", "])
def test_a_table_that_is_named_txt_is_not_read_as_lines(tmp_path, mark, title):
    rows = [["id", "document", "label (mine)"], *([str(n), f"oak {n}", "1"] for n in range(5))]
    path = write(tmp_path / "a.txt", title + "\n".join(map(mark.join, rows)))
    with pytest.raises(InputError, match=r"document.*--field"):
        read(path)
    assert read(path, "document") == [f"oak {n}" for n in range(5)]


@pytest.mark.parametrize(
    "line", ["\tAn indented line", "Yes, it is", "Little star,", "It costs 1,000 euros", "바다,나무."]
)
def test_lines_with_the_same_marks_are_no_table(tmp_path, line):
    assert read(write(tmp_path / "a.txt", f"{line}\n" * 5)) == [line.strip()] * 5


def test_lines_with_tabs_are_texts_under_the_header_that_the_error_names(tmp_path):
    lines = ["1\tthe oak, too", "2\tthe sea", "3\tmoss"]
    with pytest.raises(InputError, match='make "text" the first line'):
        read(write(tmp_path / "a.txt", "\n".join(lines)))
    assert read(write(tmp_path / "a.txt", "\n".join(["text", *lines]))) == lines


@pytest.mark.parametrize("name", ["a.json", "piped"])
def test_a_json_list_of_strings_is_a_corpus(tmp_path, name):
    assert read(write(tmp_path / name, json.dumps(TEXTS))) == TEXTS


def test_nested_fields_give_each_text_and_rows_without_one_are_counted(tmp_path):
    turns = [{"who": "a", "text": "hello"}, {"who": "b", "text": None}, {"who": "a", "text": "bye"}]
    rows = [{"turns": []}, {"title": "first", "turns": turns}, {"turns": [], "about": {"tags": ["x", "y"]}}]
    path = write(tmp_path / "talks.jsonl", json_lines(rows))
    reader = Reader(Source(path, field=("title", "turns[].text", "about.tags[]", "nowhere")), None)
    assert list(reader.rows()) == [[], ["first", "hello", "bye"], ["x", "y"]]
    assert reader.notes() == [f"{path}: 1 rows have no text"]
    with pytest.raises(InputError, match=r'line 2: "turns" holds an object.*turns.text'):
        read(path, "turns")
    with pytest.raises(InputError, match=r'no column or field "text".*title, turns\[\].who, turns\[\].text'):
        read(path)


def test_a_listing_mixes_files_and_data_sets_with_their_own_fields_and_caps(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.DatasetDict(dev=datasets.Dataset.from_dict({"body": ["saved", "past the cap"]})).save_to_disk(
        tmp_path / "saved"
    )
    (tmp_path / "repository").mkdir()
    write(tmp_path / "repository" / "train.jsonl", json_lines([{"turns": [{"text": "streamed"}]}]))
    write(tmp_path / "broken later.jsonl", '{"body": "one"}\n{"body": "two"}\n{"body": ')
    listing = """
        [[source]]
        path = "broken later.jsonl"
        cap = 2
        [[source]]
        dataset = "saved"
        split = "dev"
        cap = 1
        [[source]]
        dataset = "repository"
        field = "turns[].text"
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        assert read(write(tmp_path / "corpus.toml", listing), "body") == ["one", "two", "saved", "streamed"]
    with pytest.raises(InputError, match='no split "train", but dev'):
        read(write(tmp_path / "corpus.toml", '[[source]]\ndataset = "saved"'))


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ("", "lists no source"),
        ("[[source]]\nweight = 2", "source 1: give either a path or a dataset"),
        ('[[source]]\npath = "gone.txt"', "no file or folder .*gone.txt"),
        ('[[source]]\npath = "."\nwieght = 2', 'Did you mean "weight"'),
        ('[[source]]\npath = "."\nweight = 0', "weight must be above 0"),
        ('[[source]]\npath = "."\ncap = 0', "would read no text"),
        ('[[source]]\npath = "."\nsplit = "dev"', "only a dataset has"),
        ('[[source]]\npath = "."', "holds no file that ends in"),
        ('[[source]]\ndataset = "some/name"', r'pip install "stoker\[datasets\]"'),
    ],
)
def test_a_bad_listing_is_explained(tmp_path, monkeypatch, listing, message):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / "corpus.toml", listing))


@settings(max_examples=30)
@given(st.lists(st.sampled_from(["oak", "ship", "바다", "zebra", "the"]), min_size=1, max_size=90))
def test_windows_hold_every_token_of_a_long_text_once(tokenizer_of, words):
    windower = Windower(tokenizer := tokenizer_of("wordpiece"), max_tokens=10)
    [cut] = windower.windows([text := " ".join(words)])
    assert all(len(window) <= 10 and (window[0], window[-1]) == (0, 2) for window in cut)
    assert [token for window in cut for token in window[1:-1]] == tokenizer.encode(text).ids[1:-1]


@pytest.mark.parametrize(
    ("text", "lengths"),
    [("a" * 10_000, [10_000]), ("바" * 25_000, [10_000, 10_000, 5000]), ("word\n" * 3000, [9999, 5001])],
    ids=["short", "unspaced", "spaced"],
)
def test_a_very_long_text_is_cut_between_words_if_it_has_any(text, lengths):
    assert [len(part) for part in passages(text)] == lengths and "".join(passages(text)) == text


def prepared(sources, windower, ancestors=None, given=None, **settings):
    named = {"train": sources} | {name: [Source(path)] for name, path in (given or {}).items()}
    return splits.prepare(named, windower, Config(**settings), ancestors or Lineage(), lambda note: None)


def rows_of(sources, tokenizer, size=None, max_tokens=16, **options):
    windower = Windower(tokenizer, max_tokens)
    corpus = (found := prepared(sources, windower, **options)).corpus
    vocabulary = Vocabulary(tokenizer, corpus.counts, size)
    rows = Rows(corpus, vocabulary, windower)
    return found, vocabulary, [rows[row] for row in range(len(rows))]


def test_held_out_texts_and_their_copies_are_not_trained_on_and_weights_repeat_the_rest(
    tmp_path, labelled, tokenizer_of
):
    texts = list(labelled)
    first, second = (write(tmp_path / f"{n}.txt", "\n".join(t)) for n, t in enumerate([texts, texts[:100]]))
    sources = [Source(first), Source(second, weight=2.5)]
    test = write(tmp_path / "test.txt", "\n".join(texts[:3]))
    corpus, vocabulary, rows = rows_of(sources, tokenizer_of("wordpiece"), given={"test": test})
    seen = Counter(vocabulary.tokenizer.decode(row.tolist()) for row in rows)
    assert set(corpus.val) == {text for text in texts[3:] if key_of(text) < 0.05 * 2**63}
    assert seen.keys() == set(texts[3:]) - set(corpus.val)
    repeated = [seen[text] for text in texts[:100] if text in seen]
    assert (min(repeated), sum(repeated)) == (3, len(repeated) + round(2.5 * len(repeated)))
    assert {seen[text] for text in texts[100:] if text in seen} == {1}


def test_the_corpus_is_tokenised_once_and_in_bounded_memory(tmp_path, labelled, tokenizer_of, monkeypatch):
    monkeypatch.setattr("stoker.inputs.chunks._MOST_CHARACTERS", 20_000)
    windower, line = Windower(tokenizer_of("wordpiece"), max_tokens=128), " ".join(list(labelled)[:20])

    def peak_bytes(lines):
        path = write(tmp_path / f"{lines}.txt", "".join(f"{number} {line}\n" for number in range(lines)))
        tracemalloc.start()
        prepared([Source(path)], windower)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    monkeypatch.setattr("stoker.inputs.text._SAMPLE_BYTES", 1 << 12)
    assert peak_bytes(2000) < 1.3 * peak_bytes(500)
    monkeypatch.setattr(Windower, "ids", lambda *_: pytest.fail("tokenised again"))
    assert 12 < len(prepared([Source(tmp_path / "500.txt")], windower).val) < 50


@every_kind
def test_the_pruned_tokenizer_splits_the_corpus_as_the_teachers_and_spells_the_rest(
    labelled, tokenizer_of, kind
):
    teacher = tokenizer_of(kind)
    theirs = teacher.encode_batch(list(labelled))
    counts = np.bincount([n for found in theirs for n in found.ids], minlength=teacher.get_vocab_size())
    vocabulary = Vocabulary(teacher, counts, None)
    ours = vocabulary.tokenizer.encode_batch(list(labelled))
    assert [vocabulary.teacher_ids[found.ids].tolist() for found in ours] == [found.ids for found in theirs]
    assert sorted(vocabulary.tokenizer.get_vocab().values()) == list(range(len(vocabulary)))
    spelt = vocabulary.tokenizer.encode("the zebra").ids
    assert len(spelt) > len(teacher.encode("the zebra").ids) and vocabulary.unknown not in spelt
    assert vocabulary.translate(np.array(teacher.encode("the zebra").ids)) == spelt
    # A byte tokenizer has no unknown token.
    assert (vocabulary.unknown in vocabulary.tokenizer.encode("사막").ids) == (kind != "bpe")
    assert len(Vocabulary(teacher, counts, 10**6)) == teacher.get_vocab_size()


@every_kind
def test_a_small_vocabulary_keeps_the_commonest_and_no_window_overflows(
    tmp_path, labelled, tokenizer_of, kind
):
    sources = [Source(write(tmp_path / "corpus.txt", "\n".join(labelled)))]
    _, whole, _ = rows_of(sources, tokenizer_of(kind))
    _, small, rows = rows_of(sources, tokenizer_of(kind), size=len(whole) - 8, max_tokens=10)
    assert len(small) == len(whole) - 8
    assert len(small.tokenizer.encode("and the near").ids) == len(whole.tokenizer.encode("and the near").ids)
    assert max(map(len, rows)) == 10 and {(row[0], row[-1]) for row in rows} == {(0, 2)}
    assert all(0 <= token < len(small) and token != small.unknown for row in rows for token in row)
    with pytest.raises(InputError, match="--vocabulary 5 is too small"):
        rows_of(sources, tokenizer_of(kind), size=5)


def test_the_unknown_token_is_renumbered_with_the_rest():
    pieces = ["[PAD]", "[unused0]", "[unused1]", "[UNK]", "a"]  # as in BERT's
    teacher = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="[UNK]"))
    vocabulary = Vocabulary(teacher, np.array([0, 0, 0, 0, 1]), None)
    assert vocabulary.tokenizer.encode("z").ids == [vocabulary.unknown] != [3]


@pytest.mark.parametrize("talks", [30, 1])
def test_a_conversation_is_held_out_whole_unless_it_is_all(tmp_path, labelled, tokenizer_of, talks):
    texts = iter(labelled)
    rows = [{"turns": [next(texts) for _ in range(4)]} for _ in range(talks)]
    source = Source(write(tmp_path / "a.jsonl", json_lines(rows)), field="turns")
    corpus, _, windows = rows_of([source], tokenizer_of("wordpiece"), max_tokens=64)
    whole = [row for row in rows if {*row["turns"]}.isdisjoint(corpus.val)]
    assert len(windows) == (4 * len(whole) or 3) and len(whole) >= talks - 3


def test_noise_swaps_its_share_and_spares_the_special_tokens():
    np.random.seed(0)
    noise, window = Variants(0, 0.25, np.array([7, 8]), (1, 1)), np.array([0, 5, 5, 5, 5, 2], np.int32)
    noisy = np.array([noise(window) for _ in range(1000)])
    assert (noisy != window).mean(axis=0) == pytest.approx([0, 0.25, 0.25, 0.25, 0.25, 0], abs=0.04)
    assert set(noisy.ravel()) == {0, 2, 5, 7, 8}


def test_a_crop_is_a_span_from_anywhere_in_its_window_between_the_special_tokens():
    np.random.seed(0)
    variants, window = Variants(0.25, 0, np.array([7]), (1, 1)), np.array([0, *range(10, 50), 2], np.int32)
    drawn = [variants(window) for _ in range(2000)]
    crops = [own for own in drawn if len(own) < len(window)]
    assert len(crops) == pytest.approx(500, abs=60)
    assert all((own[0], own[-1]) == (0, 2) and (np.diff(own[1:-1]) == 1).all() for own in crops)
    assert set(np.concatenate(crops)) == set(window)
    assert variants.mean_length(len(window)) == pytest.approx(np.mean([*map(len, drawn)]), rel=0.03)


def test_a_few_books_lose_only_the_held_out_texts(tmp_path, labelled, tokenizer_of):
    texts = list(labelled)[:300]
    books = json_lines([{"pages": texts[start::3]} for start in range(3)])
    source = Source(write(tmp_path / "a.jsonl", books), field="pages")
    corpus, _, _ = rows_of([source], tokenizer_of("wordpiece"), max_tokens=64)
    assert corpus.corpus.parts[0].size == 300 - len(corpus.val) > 270


def test_a_run_of_format_1_goes_on_reading_lines_with_tabs(tmp_path):
    lines = ["1\tthe oak", "2\tthe sea"]
    assert list(format1._Reader(Source(write(tmp_path / "a.txt", "\n".join(lines))), None).texts()) == lines
    table = Source(write(tmp_path / "b.txt", "\n".join(["id\ttext", *lines])))
    assert list(format1._Reader(table, None).texts()) == ["the oak", "the sea"]


@pytest.fixture
def split(tmp_path, tokenizer_of):
    """Of a list of texts: the splits, the texts that are trained on, and the lineage that the run leaves."""
    tokenizer = tokenizer_of("wordpiece")

    def of(texts, ancestors=None, probe=None, new_data=False, **given):
        paths = {name: write(tmp_path / f"{name}.txt", "\n".join(own)) for name, own in given.items()}
        probe = probe and write_csv(tmp_path / "probe.csv", ["text", "label"], probe)
        sources = [Source(write(tmp_path / "corpus.txt", "\n".join(texts)))]
        found, vocabulary, rows = rows_of(
            sources, tokenizer, None, 64, ancestors=ancestors, given=paths, probe=probe, new_data=new_data
        )
        lineage = Lineage(({splits.KIND: found.corpus.trained()},))
        return found, {vocabulary.tokenizer.decode(row.tolist()) for row in rows}, lineage

    return of


def test_no_text_of_val_or_test_is_trained_on_even_if_it_is_not_scored(split, labelled, monkeypatch):
    monkeypatch.setattr(splits, "MOST_SCORED", 30)
    texts = list(labelled)
    found, trained, _ = split(
        texts, val=texts[50:150], test=[t.upper().replace(" ", "  ") for t in texts[:100]]
    )
    assert trained == set(texts[150:]) and len(found.val) == 30 and set(found.val) <= set(texts[100:150])
    with pytest.raises(InputError, match=r"All texts of .*val.txt are in --test"):
        split(texts, val=texts[:5], test=texts[:9])


@pytest.mark.parametrize("listed", [1000, 100], ids=["all listed", "too large to list"])
def test_no_text_is_scored_that_an_ancestor_trained_on(split, labelled, monkeypatch, listed):
    monkeypatch.setattr(prepare, "_MOST_LISTED", listed)
    monkeypatch.setattr(prepare, "_BLOCK", 64)
    texts = list(labelled)
    _, trained, lineage = split(texts[:250], val=texts[250:260])
    assert len(lineage.generations[0][splits.KIND].keys) <= min(250, 1.3 * listed)
    drawn, given = (
        split(texts, lineage, probe=labelled.items())[0],
        split(texts[:9], lineage, val=texts[9:300], test=texts[9:20] + texts[300:]),
    )
    assert trained.isdisjoint([*drawn.val, *drawn.probe.texts, *given[0].val, *given[0].test])
    with pytest.raises(InputError, match="--init may have trained on 250"):
        split(texts[:250], lineage)


def test_an_ancestor_without_a_record_needs_val_or_new_data(split, labelled):
    texts, unknown = list(labelled), Lineage(({},))
    with pytest.raises(InputError, match="--new-data"):
        split(texts, unknown)
    assert len(split(texts[9:], unknown, val=texts[:9])[0].val) == 9
    assert split(texts, unknown, new_data=True)[0].val == split(texts)[0].val


def test_no_text_of_the_probe_is_trained_on_and_half_of_the_corpus_is_left(split, labelled):
    rows = list(labelled.items())
    found, trained, _ = split(list(labelled), probe=rows[:100])
    assert len(found.probe.texts) == 100 and trained == set(list(labelled)[100:]) - set(found.val)
    found, trained, _ = split(list(labelled), probe=rows)
    assert trained.isdisjoint(found.probe.texts) and min(len(trained), len(found.probe.texts)) > 180


def test_a_field_that_no_row_has_is_refused(tmp_path, tokenizer_of):
    source = Source(
        write(tmp_path / "a.jsonl", '{"title": "oak"}\n{"title": "ship"}'), field=("title", "bdy")
    )
    with pytest.raises(InputError, match='has the field "bdy"'):
        rows_of([source], tokenizer_of("wordpiece"))
