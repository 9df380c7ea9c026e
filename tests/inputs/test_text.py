import pytest

from stoker import InputError
from stoker.inputs.text import find_encoding, read_lines, read_text, read_toml

ENGLISH = "The parcel has not arrived, and I would like to have my money back before the end of the week.\n"


def read(path, data, given=None):
    path.write_bytes(data)
    text = "".join(read_lines(path, "a", find_encoding(path, "a", given)[0]))
    assert read_text(path, "a", given)[0] == text
    return text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("given", [None, "cp1252"])
def test_unicode_is_read_whatever_code_page_is_given_for_other_files(tmp_path, encoding, given):
    text = "text,label\ncafé in 서울,a\n"
    assert read(tmp_path / "a", text.encode(encoding), given) == text


@pytest.mark.parametrize("text", ["a ~{abcd~} b", "a +AGEAYgBj- b", "\x1b[31mred\x1b[0m", "%PDF-1,a", ""])
def test_ascii_is_read_as_it_is(tmp_path, text):
    assert read(tmp_path / "a", text.encode()) == text


def test_utf8_that_begins_after_the_sample_is_utf8(tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.inputs.text._SAMPLE_BYTES", 100)
    assert read(tmp_path / "a", (text := ENGLISH * 3 + "café").encode()) == text


@pytest.mark.parametrize("lines", [1, 500])
@pytest.mark.parametrize("word", ["déjà vu", "½ cup", "£20 or €5", "I’m “José”", "Müller – Zürich"])
def test_a_few_accents_from_excel_on_windows_need_no_flag(tmp_path, word, lines):
    text = f"{ENGLISH * lines}{word}\n"
    assert read(tmp_path / "a", text.encode("cp1252")) == text


def test_a_named_code_page_holds_where_too_few_letters_show_it(tmp_path):
    text = f"{ENGLISH * 50}Łódź\n"
    assert read(tmp_path / "a", text.encode("cp1250"), "cp1250") == text


def test_utf8_with_a_stray_byte_is_an_error_and_no_code_page(tmp_path):
    with pytest.raises(InputError, match=r"line 3: this is not utf-8 .* --encoding"):
        read(tmp_path / "a", f"{ENGLISH}I’m in a café\n".encode() + b"caf\xe9\n")


@pytest.mark.parametrize(
    ("label", "encoding", "words"),
    [
        ("koi8-r", "koi8-r", "книгу о языке"),
        ("ISO-8859-2", "iso8859-2", "książkę"),
        ("latin1", "cp1252", "“5 €”"),  # the HTML standard gives these labels to wider encodings
        ("iso-8859-9", "cp1254", "“şimdi”"),
        ("ks_c_5601-1987", "cp949", "똠방각하"),
        ("iso-2022-jp", "iso2022_jp", "日本語の本"),
        ("utf-16", "utf-8", "café"),
        ("windows-1251", "utf-8", "книгу"),  # saved again by an editor, which left the declaration
    ],
)
@pytest.mark.parametrize(
    "meta", ['<meta charset="{}">', '<META http-equiv="Content-Type" content="text/html; charset={}">']
)
def test_a_pages_declared_charset_holds(tmp_path, meta, label, encoding, words):
    page = f"<html><head>{meta.format(label)}</head><p>{words}</p>"
    assert read(tmp_path / "a", page.encode(encoding)) == page


@pytest.mark.parametrize("value", ["[" * 5000 + "]" * 5000, "{a=" * 5000 + "1" + "}" * 5000], ids="lt")
def test_deeply_nested_toml_is_a_plain_error(tmp_path, value):
    (tmp_path / "a.toml").write_text(f"a = {value}")
    with pytest.raises(InputError, match="nested too deeply"):
        read_toml(tmp_path / "a.toml")
