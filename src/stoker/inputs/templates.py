"""What site generators add to Markdown and HTML. It is overwritten in place, so that offsets stay."""

import re

CALL = r"\{\{[^{}]{0,2000}\}\}|\{%[^{}]{0,2000}%\}"

_FRONT_MATTER = re.compile(
    r"\s*(?:---[ \t]*[\r\n]+(?=[ \t]*#|[^\r\n]*:).*?[\r\n](?:---|\.\.\.)|\+\+\+[ \t]*[\r\n].*?[\r\n]\+\+\+)"
    r"[ \t]*(?=[\r\n]|\Z)",
    re.DOTALL,
)
_CODE = re.compile(
    r"\{%-? *(highlight|comment)\b(?:(?!\{%-? *\1).){0,50000}?\{%-? *end\1 *-?%\}"
    r"|\{\{[<%] *highlight\b(?:(?!\{\{[<%] *highlight).){0,50000}?\{\{[<%] */highlight *[>%]\}\}"
    r"|\{\{raw\s*`[^`]{0,50000}`\s*\}\}",
    re.DOTALL,
)
# MDX imports, the fences of a container, and attribute lists.
_DIRECTIVE = re.compile(r"(?<![^\r\n])(?:import .{1,200} from ['\"]|:::|\{:)[^\r\n]*")
_DESTINATION = re.compile(rf"(?:(?<=\]\()|(?<=\]: ))(?:[^\s(){{]{{0,200}}(?:{CALL}))+")
_FIELD = re.compile(r"(?<![^\r\n])(\w+)[ \t]*[:=]([^\r\n]*)")
_TOML_TABLE = re.compile(r"[\r\n]\[")
_FILLER = "x"


def front_matter(source: str) -> dict[str, str]:
    """Its top-level fields that take one line, in YAML or TOML."""
    front = _FRONT_MATTER.match(source)
    top = _TOML_TABLE.split(front[0])[0] if front else ""
    return {name.lower(): value.strip().strip("\"'") for name, value in _FIELD.findall(top)}


def is_computed(address: str) -> bool:
    """Whether a template call makes it, also once `as_plain_markdown` has overwritten that."""
    return address.startswith(_FILLER * len("{{}}")) or bool(re.search(CALL, address))


def without_front_matter_and_code(source: str) -> str:
    if front := _FRONT_MATTER.match(source):
        source = _blank(front) + source[front.end() :]
    return _CODE.sub(_blank, source)


def as_plain_markdown(source: str) -> str:
    """A call in a link's destination has spaces, and would keep the link from being one."""
    source = _DIRECTIVE.sub(_blank, without_front_matter_and_code(source))
    return _DESTINATION.sub(lambda found: re.sub(r"[^\r\n]", _FILLER, found[0]), source)


def _blank(found: re.Match[str]) -> str:
    return re.sub(r"[^\r\n]", " ", found[0])
