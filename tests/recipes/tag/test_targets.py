"""Where a link should go. None of this needs an encoder."""

import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_similarity

from stoker.errors import InputError
from stoker.recipes.tag.data.documents import Page
from stoker.recipes.tag.data.reading import Article, Reader
from stoker.recipes.tag.links import terms
from stoker.recipes.tag.links.addresses import own_addresses
from stoker.recipes.tag.links.learning import learn_targets, score_targets
from stoker.recipes.tag.links.pages import Listed, read_pages
from stoker.recipes.tag.links.targets import Draft, Targets, mentions_in

OVENS = "Bread needs a hot oven, flour and yeast, as [the guide](https://bake.org/) says."
BOATS = "Sailing needs wind, a boat and ropes, as [the guide](http://www.sail.org/a_(b)) says."


def documents(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return [document for document, _ in Reader(True).read(folder)]


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    files = {f"posts/{n}.md": [OVENS, OVENS, BOATS][n % 3] + f" Week {n}." for n in range(12)}
    files |= {
        "posts/knots.md": "---\ntitle: Tying sailor's knots\n---\nA bowline holds a boat in any wind.",
        "help/pumps.md": "# Bilge pumps\n\nA boat needs a pump, and [a rope](../posts/knots.md#ropes) too.",
        "help/bad.md": "Never go [here](javascript:x), [up](#top) or [there]({{ site }}/x), all of us say.",
    }
    folder = tmp_path_factory.mktemp("site")
    learn_targets(documents(folder, files), [], "site", print).save(folder)
    return Targets.load(folder)


def first(targets, text, phrase, draft=None):
    mentions = mentions_in(
        text, Draft.of(text, draft or Page()), [(text.index(phrase), text.index(phrase) + len(phrase))]
    )
    [found] = targets.suggest(mentions)
    scores = [own["score"] for own in found]
    assert scores == sorted(scores, reverse=True) and sum(scores) <= 1
    return found[0]["url"] if found else None


def test_the_context_decides_between_a_phrases_addresses(targets, tmp_path):
    assert first(targets, "For a boat and ropes see the guide", "the guide") == "http://www.sail.org/a_(b)"
    assert first(targets, "For flour and yeast see the guide", "the guide") == "https://bake.org/"
    assert first(targets, "Zebras graze", "Zebras") is None
    held_out = documents(tmp_path, {"a.md": OVENS, "b.md": BOATS, "c.md": OVENS.replace("bake", "new")})
    table = score_targets(targets, held_out)["first target"]
    assert [(row["links"], row["known"], row["right_if_known"]) for row in table.values()] == [
        (3, 2, 1),
        (3, 2, 0.5),
    ]


def test_articles_are_targets_by_their_titles_but_never_their_own(targets, tmp_path):
    text = "Check the bilge pumps, and practise tying knots"
    assert first(targets, text, "bilge pumps", Page("posts/new.md")) == "../help/pumps.md"
    assert first(targets, text, "bilge pumps", Page("help/new.md")) == "pumps.md"
    assert first(targets, text, "bilge pumps", Page("posts/pumps.md")) in (None, "knots.md")
    assert first(targets, "and a rope too", "a rope", Page("posts/new.md")) == "knots.md#ropes"
    assert first(targets, "and a rope too", "a rope", Page("copy.md", "Tying sailor's knots")) in (
        None,
        "help/pumps.md",
    )
    places = [targets.place_of(tmp_path / name) for name in ("site/help/new.md", "drafts/new.md")]
    assert places == ["help/new.md", "posts/new.md"]


def test_scripts_anchors_and_templates_are_no_targets(targets):
    others = [url for url in targets.urls if ".md" not in url]
    assert sorted(others) == ["http://www.sail.org/a_(b)", "https://bake.org/"]


def test_an_articles_address_is_stated_or_follows_from_links_to_its_neighbours():
    pages = [Page(f"blog/{name}.md") for name in ("a", "b", "c/index", "d e")] + [Page("notes/wire.md")]
    pages += [Page("x/1.md", address="2020/one"), Page("x/2.md", address="https://me.org/two")]
    linked = ["/posts/a/", "/posts/b/#top", "/posts/c/", "https://github.com/google/wire"]
    assert [*own_addresses(pages, linked).values()][3:] == [
        "/posts/d%20e/",
        "/2020/one",
        "https://me.org/two",
    ]


def test_a_table_adds_pages_and_names_its_faults(targets, tmp_path):
    (table := tmp_path / "pages.csv").write_text("Title;URL\nFeeding zebras;/zoo/7\nNo address;\n")
    pages = read_pages(table, None, None, print)
    assert pages == [Listed("/zoo/7", "Feeding zebras")]
    assert first(targets.with_pages(pages), "On feeding zebras", "feeding zebras") == "/zoo/7"
    for content, message in {
        "url,title\njavascript:x,a": "line 2",
        "a,b\n1,2": "columns",
        "url,title": "no",
    }.items():
        table.write_text(content)
        with pytest.raises(InputError, match=message):
            read_pages(table, None, None, print)


def test_likeness_is_the_cosine_of_tf_idf_rows():
    rows, query = terms.matrix_of([["a", "b"], ["b", "c"], []]), terms.matrix_of([["a", "b", "z"]])
    rarities = np.log(5 / np.array([2, 3, 2, 1]))
    expected = cosine_similarity([rarities * [1, 1, 0, 1]], rarities * [[1, 1, 0, 0], [0, 1, 1, 0], [0] * 4])
    np.testing.assert_allclose(terms.Likeness(rows)(query), expected, 1e-5)


@pytest.mark.parametrize(
    ("source", "is_markdown"),
    [
        ('+++\ntitle = "A: b"\npath = "/x"\n[extra]\nurl = "no"\n+++\n- `c` *d* [e](</u v&amp;>)', True),
        ("---\r\npermalink: '/x'\r\n---\r\n# A: *b*\r\n- `c` **d** [e]\r\n\r\n[e]: </u v&>", True),
        (
            "<title>A: b</title><link rel=canonical href=/x>"
            "<li><kbd>c</kbd> <i>d</i> <a href='/u v&amp;'>e</a></li>",
            False,
        ),
    ],
)
def test_an_article_has_its_title_address_markup_and_link_addresses(source, is_markdown):
    prose = Article.of(source, is_markdown).prose
    assert (prose.title, prose.address, prose.addresses) == ("A: b", "/x", ["/u v&"])
    assert (prose.code, prose.emphasis) == ([(0, 1)], [(2, 3)])


def test_articles_without_a_usable_address_give_no_targets(tmp_path):
    found = documents(tmp_path, {"a.md": "Five plain words stand here, [up](#top)."})
    learn_targets(found, [], "site", print).save(tmp_path)
    assert first(Targets.load(tmp_path), "go up", "up") is None
