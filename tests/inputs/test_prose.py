import html

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from stoker.inputs.html import read_html
from stoker.inputs.markdown import read_markdown

ARTICLE = """\
---
title: "Front [matter](http://no)"
---

# A [heading](/no)

{{image "gopher.png"}}

{% highlight go %}
func no() {

    return
}
{% endhighlight %}

<h2 align="center">Mistyped<h2>

:::note

An [inline *link*]({{< ref "a.md" >}}#top "inline title"), a [reference][r], a [shortcut] and
<a href="/raw" class=x>a raw one</a>{{< version >}}.[^1] ![An image](i.png)<!-- hush -->

> [!NOTE]
> - Quoted   `` a`b `` &amp; \\*plain\\* **bold**, <a name="top">an anchor</a>,
>   [kramdown](/k){:target="_blank"} and <https://auto.link>.

```python
code = "[no](link)"
```

    indented [code](/no)

| Data | Table |
|---|---|
| [cell](/no) | 1 |

<div><p>In a <a href='/b'>block<span class="sr-only">(new tab)</span></a>&nbsp;of {{ x }}
HTML<sup><a href="#fn:1">1</a></sup>.</p><script>no()</script></div>

<nav>

[Home](/) is navigation.

</nav>

[r]: {{ site.url }}/r
[shortcut]: http://x/s
"""
TEXT = (
    "An inline link, a reference, a shortcut and a raw one.\n\n"
    "Quoted a`b & *plain* bold, an anchor, kramdown and https://auto.link.\n\nIn a block of HTML."
)
LINKS = ["inline link", "reference", "shortcut", "a raw one", "kramdown", "https://auto.link", "block"]


def anchors(prose):
    return [prose.text[start:end] for start, end in prose.links]


def source_of(source, prose, phrase):
    start = prose.text.index(phrase)
    return source[slice(*prose.source_range(start, start + len(phrase)))]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("front", ["---", "+++"])
def test_markdown_gives_its_prose_and_links_and_nothing_of_its_markup(line_end, front):
    source = ARTICLE.replace("---\n", f"{front}\n").replace("\n", line_end)
    prose = read_markdown(source)
    assert (prose.text, anchors(prose)) == (TEXT, LINKS)
    for word in ("shortcut", "raw", "Quoted", "plain", "anchor", "kramdown", "auto", "block", "HTML"):
        assert source_of(source, prose, word) == word


@pytest.mark.parametrize(
    ("source", "phrase", "wrapped"),
    [
        ("see [a](http://x/foo)foo here", "foo", "foo"),
        ("use `go vet` today", "go vet", "`go vet`"),
        ("use `go vet` today", "vet", "`go vet`"),
        ("the **new Rust** book", "Rust book", "**new Rust** book"),
        ("the **Rust** book", "Rust book", "**Rust** book"),
        ("the **Rust** book", "the Rust", "the **Rust**"),
        ("the ***Rust*** book", "Rust", "Rust"),
        ("the <em>Rust</em> book", "Rust book", "<em>Rust</em> book"),
        ("> one\n> two &amp; three", "one two &", "one\n> two &amp;"),
        ("1.\tfirst\n\n\tsecond 😀 third", "third", "third"),
    ],
)
def test_a_source_range_can_be_wrapped_in_a_link(source, phrase, wrapped):
    assert source_of(source, read_markdown(source), phrase) == wrapped


def test_a_page_gives_its_prose_without_navigation_scripts_and_code():
    page = """<!DOCTYPE html><HTML><head><title>No</title><style>p { color: red }</style>
    <body><header><a href=/>Home</a></header><div class="menu"><p>No <a href=/x>menu</a></div>
    <p>Outside the main part.<main><h1>No</h1>
    <P>AT&T's caf&eacute; <A HREF=/docs/>has <b>two</b></A><a href=/b>links</a><br>and 1 < 2
    <p hidden>No<p>Unclosed <a href="/c">link<ul><li>item</ul>
    <pre>no <a href=/n>code</a></pre><script>if (a<b) write("<p>no</p>")</script><![if IE]>
    <table><tr><th>No<tr><td>no</table><table><tr><td>Layout</td></tr></table></main><footer>No"""
    prose = read_html(page)
    assert prose.text.split("\n\n") == [
        "AT&T's café has twolinks and 1 < 2",
        "Unclosed link",
        "item",
        "Layout",
    ]
    assert anchors(prose)[:3] == ["has two", "links", "link"]
    assert source_of(page, prose, "café") == "caf&eacute;"


PIECES = [
    "word",
    "é😀",
    "x1",
    " ",
    " ",
    "\n",
    "\n\n",
    "\t",
    "*",
    "**",
    "_",
    "`",
    "``",
    "[",
    "](/u)",
    "]",
    "![",
    "\\",
]
PIECES += [
    "&amp;",
    "&",
    "> ",
    "- ",
    "1. ",
    "# ",
    "<b>",
    "</b>",
    "<a href=u>",
    "</a>",
    "<",
    ">",
    "<!--",
    "-->",
    "<p>",
]
soups = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)


@pytest.mark.parametrize("read", [read_markdown, read_html])
@given(source=soups)
def test_every_letter_of_the_prose_stands_where_its_source_range_says(read, source):
    prose = read(source)
    for at, character in enumerate(prose.text):
        if character.isalnum():
            assert character in html.unescape(source[slice(*prose.source_range(at, at + 1))])
    edges = [edge for link in prose.links for edge in link]
    assert edges == sorted(edges)
    assert all(anchor == anchor.strip() != "" and "\n" not in anchor for anchor in anchors(prose))


@given(st.lists(st.sampled_from(PIECES[:22]), max_size=25).map("".join))
def test_markdown_and_the_page_rendered_from_it_give_the_same(source):
    ours, rendered = read_markdown(source), read_html(MarkdownIt().render(source))
    assert (ours.text, ours.links) == (rendered.text, rendered.links)
