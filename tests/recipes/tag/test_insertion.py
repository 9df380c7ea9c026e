"""Links go in where a renderer sees them as such, and nothing else changes."""

import re
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from stoker.recipes.tag.data.reading import Article
from stoker.recipes.tag.links.insertion import as_patch, with_links


def linked(source, targets, is_markdown=True, most=None):
    """`targets` has a pattern in the prose and an address for each match. Earlier ones score higher."""
    article, spans = Article.of(source, is_markdown), []
    for pattern, url in targets:
        for found in re.finditer(pattern, article.prose.text):
            place = dict(zip(("start", "end"), article.prose.source_range(*found.span()), strict=True))
            span = {
                "start": found.start(),
                "end": found.end(),
                "score": 1 / (1 + len(spans)),
                "source": place,
            }
            spans.append(span | {"targets": [{"url": url, "score": 0.9}]})
    return with_links(article, spans, 0.5, most, "utf-8")[0]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a book, the book", "a [book](/b), the book"),
        ("use `cargo book` or", "use [`cargo book`](/b) or"),
        ("Wow!book", 'Wow!<a href="/b">book</a>'),
        ("<div>\nthe book\n</div>", '<div>\nthe <a href="/b">book</a>\n</div>'),
        ("[[book]] $book$ [book][no] http://x.org/book a@book.org book", None),
        ("<a name=x>book</a> ![book](i 'book') <code>book\n\nbook", None),
        ("book and [that](/b/)", "book and [that](/b/)"),
    ],
)
def test_a_link_goes_where_it_can_stand_and_each_target_once(source, expected):
    assert linked(source, [("book", "/b")]) == (expected or source.removesuffix("book") + "[book](/b)")


def test_the_limit_counts_links_that_went_in_and_a_script_never_does():
    targets = [("one", "javascript:alert(1)"), ("two", "/2"), ("three", "/3"), ("four", "/4")]
    assert linked("one [[two]] three four", targets, most=1) == "one [[two]] [three](/3) four"


class Rendered(HTMLParser):
    """Each character and tag, but for the links under /new, which are listed."""

    def __init__(self, page):
        super().__init__()
        self.rest, self.new, self._open = [], [], []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        is_new = tag == "a" and (dict(attrs).get("href") or "").startswith("/new")
        if is_new:
            assert len(attrs) == 1 and not self._open
            self.new.append(unquote(attrs[0][1]))
        self.rest += [] if is_new else [(tag, attrs)]
        self._open += [is_new] * (tag in ("a", "code"))

    def handle_endtag(self, tag):
        if not (tag in ("a", "code") and self._open and self._open.pop()):
            self.rest.append(f"</{tag}>")

    def handle_data(self, data):
        self.rest += data


PIECES = [
    "ab",
    "ab",
    "cd",
    "cd",
    " ",
    " ",
    " ",
    "é😀",
    "\n",
    "\r\n",
    "\n\n",
    "\n> ",
    "\n- ",
    "\n    ",
    "&amp;",
]
PIECES += [
    *"*_`[]!\\()<>",
    "**",
    "[ab](/old)",
    "![cd](i)",
    "<b>ab</b>",
    "<code>cd</code>",
    "<img alt='ab'>",
    "<div>",
]
ADDRESSES = st.lists(st.sampled_from([*"()<>\"' \\`[]*_|é{}", "&amp;", "&copy;", "?a=1&b"]), max_size=4).map(
    "".join
)


@pytest.mark.parametrize("is_markdown", [True, False])
@given(source=st.lists(st.sampled_from(PIECES), min_size=3, max_size=20).map("".join), ending=ADDRESSES)
def test_a_rendered_page_gains_the_links_and_nothing_else(is_markdown, source, ending):
    targets = [("ab cd", f"/new1{ending}"), ("ab", f"/new2{ending}"), (r"cd\S?", f"/new3{ending}")]
    result = linked(source, targets, is_markdown)
    before, after = (Rendered(MarkdownIt().render(own) if is_markdown else own) for own in (source, result))
    assert after.rest == before.rest
    assert len(set(after.new)) == len(after.new) and set(after.new) <= {url for _, url in targets}
    rest = iter(result)
    assert all(character in rest for character in source)
    assert (result == source) == (not after.new)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_patch_applies(tmp_path, monkeypatch, encoding, line_end):
    monkeypatch.chdir(tmp_path)
    text = line_end.join(["--- café book", *"abcdefgh", "\x0c", "book"])
    old, new = text.encode(encoding), text.replace("book", "[book](/b)").encode(encoding)
    Path('my "drafts"').mkdir()
    (file := tmp_path / 'my "drafts"' / "é b.md").write_bytes(old)
    subprocess.run(["patch", "-p0", "--batch"], input=as_patch(file, old, new), check=True)
    assert file.read_bytes() == new


@pytest.mark.parametrize(
    "closed",
    [
        "Date: 2020\nTitle: A book\nTags: book, x",
        "export const d = 'the\nbook'",
        "{{< code >}}\n\nthe book\n\n{{< /code >}}",
        "{% raw %}\n\nthe book\n\n{% endraw %}",
        "\\begin{align*}\nthe book\n\\end{align*}",
    ],
)
def test_no_link_goes_into_what_a_generator_does_not_read_as_prose(closed):
    assert linked(f"{closed}\n\nNote: a book", [("book", "/b")]) == f"{closed}\n\nNote: a [book](/b)"


def test_a_bare_address_stays_and_one_with_a_secret_is_no_target():
    source = "see https://x.org/a_(b) or book"
    assert linked(source, [(r"https\S+", "https://x.org/a_(b)")]) == source
    for url in (
        "https://bob:pw@x.org/",
        "https://x.org/?a=1&access_token=2",
        "/a?key=1",
        "/a?X-Amz-Signature=1",
    ):
        assert linked(source, [("book", url)]) == source
    assert linked(source, [("book", "/a?monkey=1")]) != source
