"""The recipes' own parsers read back whatever is written in their forms, and refuse the rest plainly."""

import json
from collections import Counter

import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import write_csv
from support.songs import write_tune

from stoker.errors import InputError
from stoker.inputs.unpacking import PlainFile
from stoker.recipes.decide.data.columns.answers import items_of
from stoker.recipes.decide.data.columns.grids import parse_grid
from stoker.recipes.distill.data.reading import Reader as CorpusReader
from stoker.recipes.distill.data.sources import Source
from stoker.recipes.forecast.config import Format, Positions
from stoker.recipes.forecast.data.reading import Reader as PriceReader
from stoker.recipes.music.composing import _parse_meter
from stoker.recipes.music.data.catalogue import Catalogue
from stoker.recipes.music.data.keys import Key, parse_key
from stoker.recipes.music.data.midi.events import Malformed
from stoker.recipes.music.data.midi.reading import parse_song
from stoker.recipes.music.data.song import Meter
from stoker.recipes.tag.config import Config as TagConfig
from stoker.recipes.tag.data.documents import from_record
from stoker.recipes.tag.data.reading import Reader as SpanReader

WORDS = st.text("abcé字", min_size=1, max_size=4)
QUICK = settings(max_examples=40)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


@given(st.lists(WORDS, min_size=1, max_size=4, unique=True), st.sampled_from("|;,"))
def test_answers_are_read_back_from_any_list(answers, separator):
    for cell in (separator.join(answers), f"{separator} ".join(answers), json.dumps(answers), repr(answers)):
        assert items_of(cell, separator) == answers


@given(st.lists(st.text("xo.", min_size=3, max_size=3), min_size=1, max_size=4))
def test_a_grid_is_read_back_and_a_ragged_one_is_none(lines):
    rows = [list(line) for line in lines]
    assert (
        parse_grid("/".join(lines)) == parse_grid(json.dumps(rows)) == parse_grid(str(np.array(rows))) == rows
    )
    assert parse_grid("/".join([*lines, "x"])) is None


@given(
    st.lists(
        st.tuples(st.lists(WORDS, min_size=1, max_size=3), st.sampled_from([None, "A", "B"])), min_size=1
    ),
    st.sampled_from(["BBII", "SBIE", "UBIL"]),
)
@QUICK
def test_spans_are_read_back_from_conll(folder, parts, scheme):
    """A scheme has the roles of a lone word, and of the first, a middle and the last of several."""

    def role(at, count):
        return scheme[0 if count == 1 else 1 if at == 0 else 3 if at == count - 1 else 2]

    lines = [
        f"{word} {role(at, len(words))}-{label}" if label else f"{word} O"
        for words, label in parts
        for at, word in enumerate(words)
    ]
    (folder / "a.conll").write_text("\n".join(lines), encoding="utf-8")
    [(document, _)] = SpanReader(True, None, ()).read(folder / "a.conll")
    found = [(document.text[start:end].split(), label) for start, end, label in document.spans]
    assert found == [part for part in parts if part[1]]


@given(st.lists(st.lists(WORDS, max_size=3), min_size=1, max_size=4).filter(any))
@QUICK
def test_a_nested_field_gives_its_texts_in_order(folder, talks):
    records = ({"turns": [{"text": text, "by": 1} for text in talk]} for talk in talks)
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    reader = CorpusReader(Source(folder / "a.jsonl", field="turns[].text"), None)
    assert list(reader.rows()) == talks


@given(st.integers(0, 999), st.booleans(), st.booleans(), st.sampled_from([",.", ";,", "\t."]))
@QUICK
def test_prices_are_read_back_wide_or_long_in_either_order(folder, seed, long, backwards, marks):
    chance = np.random.default_rng(seed)
    prices = np.exp(chance.normal(3, 0.1, (12, 3))).round(2)
    prices[chance.integers(1, 11, 2), chance.integers(2, size=2)] = np.nan
    frame = pandas.DataFrame(prices, pandas.bdate_range("2021-03-01", periods=12, name="Date"), list("ABC"))
    written = frame.melt(var_name="ticker", value_name="close", ignore_index=False) if long else frame
    written[:: -1 if backwards else 1].to_csv(folder / "a.csv", sep=marks[0], decimal=marks[1])
    panel, _ = PriceReader(Format(), lambda note: None).read([folder / "a.csv"])
    np.testing.assert_allclose(panel.returns, 100 * np.log(frame[panel.assets]).diff(), atol=1e-9)


@given(
    st.integers(0, 11), st.booleans(), st.sampled_from([str, str.lower, lambda name: name.replace("#", "♯")])
)
def test_a_key_is_read_back(tonic, minor, spell):
    assert parse_key(spell(str(Key(tonic, minor)))) == Key(tonic, minor)


@given(st.floats(0, 1), st.binary(min_size=1, max_size=4), st.booleans())
@settings(max_examples=150)
def test_a_damaged_song_is_read_or_skipped(folder, place, junk, rest):
    data = write_tune(folder / "a.mid", 0, 2, bars=2).read_bytes()
    at = int(place * len(data))
    (folder / "a.mid").write_bytes(data[:at] + junk + data[at + len(junk) :] * rest)
    try:
        song = parse_song(PlainFile(folder / "a.mid", "a.mid", ".mid"), Counter())
    except (Malformed, InputError) as error:
        assert str(error)
    else:
        assert all(position < song.meters[bar].ticks for bar, _, position, *_ in song.notes)


LEAVES = st.none() | st.integers(-2, 9) | st.floats() | st.sampled_from(["a b c", "O", "B-x", "3", ""])
SPANS = st.lists(LEAVES, max_size=4) | st.dictionaries(st.sampled_from(["start", "end", "label"]), LEAVES)
FIELDS = st.sampled_from(["text", "spans", "tokens", "tags", "labels", "input_ids", "attention_mask", "id"])


@given(st.dictionaries(FIELDS, LEAVES | st.lists(LEAVES | SPANS, max_size=3)), st.booleans())
@settings(max_examples=200)
def test_any_record_gives_ordered_spans_or_is_refused_with_its_place(record, with_text):
    try:
        document = from_record(
            record | {"text": "a b c"} if with_text else record, 1, "here", ["O", "B-x"], True
        )
    except InputError as error:
        assert str(error).startswith("here")
    else:
        edges = [edge for span in document.spans for edge in span[:2]]
        assert edges == sorted(edges) and max(edges, default=0) <= len(document.ids or document.text)


@given(st.dictionaries(st.text("aé=.", min_size=1), st.floats(0.1, 9), min_size=1), st.booleans())
@QUICK
def test_weights_are_read_back_as_words_or_with_commas(weights, joined):
    pairs = tuple(f"{name}={weight}" for name, weight in weights.items())
    pairs = (",".join(pairs),) if joined else pairs
    assert Positions.of(pairs, ()).sizes() == TagConfig(class_weights=pairs).given_weights() == weights


@given(st.integers(0, 70), st.integers(0, 40), st.sampled_from(["/", " / "]))
def test_a_meter_is_read_back_or_refused(beats, value, slash):
    if value in (1, 2, 4, 8, 16, 32) and 0 < 4 * beats / value <= 16:
        assert _parse_meter(f"{beats}{slash}{value}") == Meter(beats, value)
    else:
        with pytest.raises(InputError, match="no meter"):
            _parse_meter(f"{beats}{slash}{value}")


@given(st.integers(0, 999), st.sampled_from(["{}", "{:03}", "{:03}.mid", "Jigs/{:03}.MID", "jigs\\{:03}"]))
@QUICK
def test_a_table_finds_its_song_however_it_names_it(folder, number, form):
    catalogue = Catalogue(
        write_csv(folder / "a.csv", ["song", "style"], [[form.format(number), "jig"]]), None
    )
    assert catalogue.find(f"songs/jigs/{number:03}.mid").style == "jig"
    assert catalogue.find(f"songs/jigs/1{number:03}.mid") is None
