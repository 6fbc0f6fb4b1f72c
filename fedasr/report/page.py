"""A self-contained HTML page, with its figures and tables beside it as files."""

import base64
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

import jinja2
from markupsafe import Markup, escape

from fedasr.errors import printable
from fedasr.report.tables import Table
from fedasr.report.wording import ATTACKS, TERMS, marked
from fedasr.storage.files import PAGE_FILE, write_private

_WITH_SPEECH = re.compile(r"examples\.(csv|md|tex)|spectrograms-\d+\.(svg|pdf)")
_WAY_BACK = f'<nav><a href="../{PAGE_FILE}">Back to the overview</a></nav>'
_COMMAND = re.compile(r"`((?:fedasr|flwr) [^`]+)`")


@dataclass(frozen=True)
class Picture:
    name: str
    description: str
    render: Callable[[str], bytes]
    """In a format such as "pdf". It is slow, and a terminal never asks for it."""

    @cached_property
    def svg(self) -> bytes:
        return self.render("svg")

    @property
    def uri(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg).decode()

    def write(self, folder: Path) -> None:
        """The PDF takes twice as long as the rest, so it is kept if the figure has not changed."""
        svg, pdf = (folder / f"{self.name}.{kind}" for kind in ("svg", "pdf"))
        if not (pdf.exists() and svg.exists() and svg.read_bytes() == self.svg):
            pdf.unlink(missing_ok=True)
            write_private(svg, self.svg)
            write_private(pdf, self.render("pdf"))


class Card(NamedTuple):
    title: str
    verdict: str
    sentence: str
    figure: str
    link: str


@dataclass
class Section:
    title: str
    text: str = ""
    figures: Sequence[Picture] = ()
    tables: Mapping[str, Table] = field(default_factory=dict)
    """By the name of their files."""
    points: Sequence[str] = ()
    code: str = ""
    cards: Sequence[Card] = ()
    sounds: Mapping[str, str] = field(default_factory=dict)
    """WAV files in the page's folder, by their labels."""

    def __post_init__(self) -> None:
        self.tables = {name: table for name, table in self.tables.items() if table.rows}

    def without_links(self) -> "Section":
        """A terminal and a notebook get the cards as a table."""
        rows = [[card.title, card.verdict, card.sentence, card.figure] for card in self.cards]
        cards = Table(["Question", "Verdict", "Finding", "Figure"], rows)
        return replace(self, cards=(), tables={"cards": cards, **self.tables})


class Detail(Section):
    """A detail is on the page, but not in the terminal."""


@dataclass
class Page:
    title: str
    lead: str
    sections: Sequence[Section]
    verdict: str = ""
    grounds: str = ""
    """What the lead rests on, and how sure it is."""

    def __post_init__(self) -> None:
        """A section with nothing but its title is left out."""
        self.sections = [s for s in self.sections if any(vars(replace(s, title="")).values())]

    def write(self, folder: Path) -> None:
        sections, sound = [*self.sections, *self._glossary()], partial(_sound, folder)
        html = _template().render(page=self, sections=sections, folder=folder, sound=sound)
        # An overview is written after its questions' pages, which keep their link when redrawn.
        is_linked = _WAY_BACK in _text_of(folder / PAGE_FILE)
        write_private(folder / PAGE_FILE, _linked(html) if is_linked else html)
        for part in (folder / card.link for section in self.sections for card in section.cards):
            if text := _text_of(part):
                write_private(part, _linked(text))
        # A table or a figure that is no longer shown may hold what people said.
        shown = {name for s in self.sections for name in (*s.tables, *(f.name for f in s.figures))}
        for file in [*folder.glob("tables/*"), *folder.glob("figures/*")]:
            if _WITH_SPEECH.fullmatch(file.name) and file.stem not in shown:
                file.unlink()
        for section in self.sections:
            for figure in section.figures:
                figure.write(folder / "figures")
            for name, table in section.tables.items():
                title = table.caption or section.title
                table = replace(table, caption=f"{title} ({self.title}). {section.text}".strip())
                write_private(folder / "tables" / f"{name}.csv", table.to_csv())
                write_private(folder / "tables" / f"{name}.md", table.to_markdown())
                write_private(folder / "tables" / f"{name}.tex", table.to_latex())

    def summary_html(self) -> str:
        """For a notebook: the first section, and the others that are more than detail."""
        sections = [s for n, s in enumerate(self.sections) if n == 0 or not isinstance(s, Detail)]
        return _template().render(page=self, sections=map(Section.without_links, sections))

    def _glossary(self) -> Iterator[Section]:
        """Explains the attacks that its tables name, and the terms that it uses."""
        prose, cells = [self.verdict, self.lead, self.grounds], []
        for section in map(Section.without_links, self.sections):
            prose += [section.title, section.text, *section.points]
            for table in section.tables.values():
                cells += [cell for row in [table.header, *table.text_rows] for cell in row]
        text, named = " ".join(prose + cells), {cell.partition(" ")[0] for cell in cells}
        if attacks := [f"{marked(n)} reads {what}." for n, what in ATTACKS.items() if n in named]:
            yield Detail("What each attack reads", points=attacks)
        if used := [term for term in TERMS if re.search(rf"\b{term}s?\b", text, re.IGNORECASE)]:
            yield Detail("Terms", points=[f"{term}: {TERMS[term]}" for term in used])


def _text_of(page: Path) -> str:
    return page.read_text("utf-8", "replace") if page.is_file() else ""


def _linked(html: str) -> str:
    return html.replace("<nav></nav>", _WAY_BACK)


def _sound(folder: Path, file: str) -> str:
    path = (folder / file).resolve()
    # A result is data, and must not make the page take in a file from elsewhere.
    is_own = path.is_file() and path.is_relative_to(folder.resolve())
    return base64.b64encode(path.read_bytes() if is_own else b"").decode()


@cache
def _template() -> jinja2.Template:
    def shown(value: object) -> object:
        if type(value) is not str:
            return value
        return Markup(_COMMAND.sub(r"<code>\1</code>", str(escape(printable(value)))))

    return jinja2.Template(_PAGE, autoescape=True, finalize=shown)


# The HTML is kept in the source, as Flower's app bundle drops HTML files.
_PAGE = """\
{# A browser would break an interval at its hyphen. -#}
{% macro unbroken(text) -%}
{% if text | length < 17 %}<span class="short">{{ text }}</span>
{%- elif " " in text %}{% for word in text.split() %}{{ unbroken(word) }} {% endfor %}
{%- else %}{{ text }}{% endif %}
{%- endmacro -%}
{# A notebook has styles of its own, and would typeset what stands between two dollar signs. -#}
{% if not folder %}<div class="tex2jax_ignore mathjax_ignore">{% else -%}
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'">
<title>{{ page.title }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 62rem; margin: 0 auto; padding: 1.5rem 1rem 4rem; overflow-wrap: anywhere; }
h1 { font-size: 1.1rem; color: #55606e; margin: 0 0 .75rem; }
h2 { font-size: 1.2rem; margin: 2.25rem 0 .25rem; }
.lead { font-size: 1.15rem; padding: 1rem 1.25rem; background: #f4f6f8;
        border-left: .4rem solid #55606e; }
.lead strong { display: block; font-size: 1.7rem; }
.leaks { border-color: #b3261e; } .leaks strong { color: #b3261e; }
.inconclusive { border-color: #946200; } .inconclusive strong { color: #946200; }
.not-detected { border-color: #1d6b45; } .not-detected strong { color: #1d6b45; }
.figures { display: flex; flex-wrap: wrap; gap: 1rem; align-items: flex-start; }
.scroll { overflow-x: auto; max-width: 100%; }
img { max-width: 100%; }
table { border-collapse: collapse; margin: .75rem 0; font-size: .9rem; overflow-wrap: normal;
        font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .3rem .9rem .3rem 0; border-bottom: 1px solid #dde2e8; }
th { vertical-align: bottom; } caption { text-align: left; font-weight: 600; }
.short { white-space: nowrap; }
@media (max-width: 40rem) { .long { min-width: 18rem; } }
pre { white-space: pre-wrap; background: #f4f6f8; padding: .75rem 1rem; font-size: .85rem; }
.card { display: grid; grid-template-columns: 8.5rem 7.5rem 1fr 16.5rem; gap: .1rem 1rem;
        padding: .7rem 0; border-bottom: 1px solid #dde2e8; }
.card a { font-weight: 600; color: inherit; }
@media screen and (max-width: 52rem) {
  .card { grid-template-columns: 1fr auto; } .card span, .card b { grid-column: 1 / -1; } }
@media print {
  body { font-size: 9pt; line-height: 1.35; padding: 0; } ul, p, pre { margin-block: .3rem; }
  h2 { font-size: 11pt; margin-top: .7rem; break-after: avoid; }
  .lead { font-size: 11pt; padding-block: .4rem; } .lead strong { font-size: 15pt; }
  .card { grid-template-columns: 6.5rem 5rem 1fr 12.5rem; padding: .35rem 0; }
  .card, .lead, tr, img { break-inside: avoid; } .scroll { overflow: visible; }
  table { font-size: 9pt; } th, td { padding-block: .1rem; } }
</style>
</head>
<body>
<nav></nav>
<h1>{{ page.title }}</h1>{% endif %}
<p class="lead {{ page.verdict | replace(' ', '-') }}">
{%- if page.verdict %}<strong>Verdict: {{ page.verdict }}</strong> {% endif %}{{ page.lead }}</p>
{% if page.grounds %}<p>{{ page.grounds }}</p>{% endif %}
{% for section in sections %}
{% set heading = 'h2' if folder else 'h4' -%}
{% if section.title %}<{{ heading }}>{{ section.title }}</{{ heading }}>{% endif %}
{% for card in section.cards %}<div class="card {{ card.verdict | replace(' ', '-') }}">
<a href="{{ card.link }}">{{ card.title }}</a> <strong>{{ card.verdict }}</strong>
<span>{{ card.sentence }}</span> <b>{{ card.figure }}</b></div>
{% endfor %}
{% if section.text %}<p>{{ section.text }}</p>{% endif %}
{% if section.figures %}<div class="figures">
{% for figure in section.figures %}<img alt="{{ figure.description }}" src="{{ figure.uri }}">
{% endfor %}</div>{% endif %}
{% if section.sounds %}<div class="figures">
{% for label, file in section.sounds.items() %}<label>{{ label }}<br>
<audio controls src="data:audio/wav;base64,{{ sound(file) }}"></audio></label>
{% endfor %}</div>{% endif %}
{% for table in section.tables.values() %}<div class="scroll"><table>
{% if table.caption %}<caption>{{ table.caption }}</caption>{% endif %}
<tr>{% for cell in table.header %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in table.text_rows %}<tr>
{%- for cell in row %}<td{% if cell | length > 30 %} class="long"{% endif %}>
{{- unbroken(cell) if folder else cell }}</td>{% endfor %}</tr>
{% endfor %}</table></div>{% endfor %}
{% if section.points %}<ul>{% for point in section.points %}<li>{{ point }}</li>{% endfor %}</ul>
{% endif %}
{% if section.code %}<pre>{{ section.code }}</pre>{% endif %}
{% endfor %}
{% if folder %}</body></html>{% else %}</div>{% endif %}
"""
