import unicodedata

import numpy as np
import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st
from support.encoders import tiny_bert, tiny_deberta
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from stoker import InputError
from stoker.recipes.tag.data.documents import Document, Span, from_record, from_tokens
from stoker.recipes.tag.data.portable.cutting import window_ranges
from stoker.recipes.tag.data.portable.units import Normal, normalize
from stoker.recipes.tag.data.windows import Windower


def byte_level():
    pieces = ["<pad>", "<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), ")."]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [(")", ".")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 3), ("<s>", 2), add_prefix_space=False)
    return tokenizer


@pytest.fixture(scope="module", params=["wordpiece", "sentencepiece", "bytes"])
def tokenizer(request, tmp_path_factory):
    if request.param == "bytes":
        return byte_level()
    make = tiny_bert if request.param == "wordpiece" else tiny_deberta
    return Tokenizer.from_file(str(make(tmp_path_factory.mktemp("encoder"), ["see"]) / "tokenizer.json"))


def encode(tokenizer, *documents, units="words"):
    return Windower(tokenizer, 18, tokenizer.get_vocab_size(), ["a", "b"], units=units).encode(documents)


def test_words_are_whole_in_any_script(tokenizer):
    words = [
        "see",
        "👩‍👩‍👧",
        "서울에서",
        "cafe\u0301",
        "(",
        "ﬁne_1",
        ")",
        ".",
        "東",
        "京",
        "🇰🇷",
        "हिन्दी",
        "end",
    ]
    text = "\x00 see👩‍👩‍👧 서울에서\x07 cafe\u0301\u200b (ﬁne_1).\r\n東京 🇰🇷 हिन्दी\t\x1bend"
    data, _ = encode(tokenizer, Document(1, "", text, []))
    assert [text[start:end] for start, end in data.words] == words


def test_a_word_is_read_at_its_own_first_token(tokenizer):
    text = "see x zebra\n\nq" + " k" * 30
    data, _ = encode(tokenizer, Document(1, "", text, []))
    read = np.concatenate([data.windows[n][data.places[n]] for n in range(len(data.windows))])
    assert [tokenizer.id_to_token(id_).lstrip("▁Ġ")[0] for id_ in read] == [word[0] for word in text.split()]


def test_tags_mark_each_spans_first_word_and_take_in_a_word_that_it_cuts(tokenizer):
    first = Document(1, "", "ab cd ef gh", [Span(0, 5, "a"), Span(6, 7, "a")])
    data, _ = encode(tokenizer, first, Document(2, "", "", []), Document(3, "", "ij kl", [Span(3, 5, "b")]))
    assert data.tags.tolist() == [1, 2, 1, 0, 0, 3]
    assert data.firsts.tolist() == [True, False, False, False, True, False]
    assert data.spans.tolist() == [[0, 5, 0], [6, 7, 0], [16, 18, 1]]


@given(st.text(st.sampled_from([*"ab .\n\n\n\x00\u0301é😀한", "\ud800"]) | st.characters(), max_size=120))
def test_every_word_of_any_text_has_one_place_in_one_window(tokenizer, text):
    data, _ = encode(tokenizer, Document(1, "", text, []))
    assert len(data.places.values) == len(data.words) == len(data.tags)
    assert (np.diff(data.words.ravel()) >= 0).all()
    covered = "".join(text[start:end] for start, end in data.words)
    assert [c for c in covered if c in "ab"] == [c for c in text if c in "ab"]
    for number in range(len(data.windows)):
        window, places = data.windows[number], data.places[number]
        assert (window[0], window[-1], len(window) <= 18) == (2, 3, True)
        assert places.min() > 0 and places.max() < len(window) - 1


@given(
    st.text(st.sampled_from([*"ab .\né서울が\u0323ệÅﬁＡ≠", "\u212b"]), max_size=40),
    st.sampled_from(["NFD", "NFKC", "NFKD"]),
    st.sampled_from(["words", "characters"]),
)
@settings(max_examples=60)
def test_every_normal_form_gives_the_same_windows_and_offsets_into_its_own_text(tokenizer, text, form, units):
    text = text.replace("ﬁ", "f") if units == "characters" else text  # half a ligature has no offsets
    found = []
    for spelt in (unicodedata.normalize(own, text) for own in ("NFC", form)):
        data, _ = encode(tokenizer, Document(1, "", spelt, []), units=units)
        words = [unicodedata.normalize("NFKC", spelt[start:end]) for start, end in data.words]
        found.append((data.windows.values.tolist(), data.places.values.tolist(), words))
    assert found[0] == found[1]


def test_a_sign_stays_apart_from_its_word_and_given_tokens_keep_their_offsets(tokenizer):
    data, _ = encode(tokenizer, Document(1, "", "ab™ c", []))
    assert data.words.tolist() == [[0, 2], [2, 3], [4, 5]]
    data, _ = encode(tokenizer, from_tokens(1, "", ["e\u0301e\u0301", "ﬁ", "b"], ["O", "B-A ", "O"], None))
    assert (data.words.tolist(), data.tags.tolist()) == ([[0, 4], [5, 6], [7, 8]], [0, 1, 0])


@given(st.integers(0, 400), st.sets(st.integers(1, 399), max_size=20), st.integers(14, 64))
def test_windows_answer_for_every_token_once_and_with_context(count, separators, room):
    separators = sorted(at for at in separators if at < count)
    owned = []
    for begin, end, own_begin, own_end in window_ranges(count, np.array(separators, int), room):
        assert end - begin <= room
        assert own_begin - begin >= room // 8 or begin == 0 or begin - 1 in separators
        assert end - own_end >= room // 8 or end == count or end in separators
        owned += range(own_begin, own_end)
    assert [at for at in owned if at not in separators] == [at for at in range(count) if at not in separators]


def window(**fields):
    return from_record(fields, 1, "a.jsonl, line 7", (), labelled=True)


def test_a_pretokenised_window_keeps_its_ids_and_ignores_minus_100(tokenizer):
    ids, labels = [2, 10, 11, 12, 13, 14, 3, 0], [-100, 0, 1, -100, 1, 0, -100, 1]
    data, _ = Windower(tokenizer, 18, 50, ["1"]).encode(
        [window(input_ids=ids, attention_mask=[1] * 7 + [0], labels=labels)]
    )
    assert data.windows[0].tolist() == ids[:7]
    assert (data.places[0].tolist(), data.tags.tolist()) == ([1, 2, 4, 5], [0, 1, 2, 0])


def test_an_id_beyond_the_vocabulary_is_an_error_with_its_line(tokenizer):
    with pytest.raises(InputError, match="line 7: the id 9999 is beyond"):
        encode(tokenizer, window(input_ids=[2, 9999, 3], labels=[-100, 1, -100]))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.text("ae 🇳🇴👩\u200d\u0301\u0323\u0344\u0f73\u093e\u0600", max_size=3), st.integers(1, 40)
        )
    )
)
def test_runs_of_flags_and_marks_read_as_the_libraries_read_them(runs):
    text = "".join(part * count for part, count in runs)
    assert all(normalize(form, text) == unicodedata.normalize(form, text) for form in ("NFC", "NFKC"))
    expected = [list(found.span()) for found in regex.finditer(r"(?![\s\p{Cc}\p{Cf}])\X", text)]
    assert Normal.of(text, None).units("characters").tolist() == expected
