"""A report.html as a browser would take it."""

from collections import defaultdict
from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.texts, self.attributes, self._tag = defaultdict(list), defaultdict(list), None
        self.feed((run / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self._tag = tag
        self.attributes[tag].append(dict(attributes))

    def handle_data(self, text):
        self.texts[self._tag] += [text.strip()] * bool(text.strip())

    def paths(self, kind):
        return [path["d"] for path in self.attributes["path"] if kind in path["class"].split()]
