"""A self-contained HTML page, with its figures and tables beside it as files."""

import base64
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

import jinja2

from fedasr.errors import printable
from fedasr.report import templates
from fedasr.report.tables import Table
from fedasr.report.terms import explained
from fedasr.storage.files import PAGE_FILE, write_private

_WITH_SPEECH = re.compile(r"examples\.(csv|md|tex)|spectrograms-\d+\.(svg|pdf)")
_WAY_BACK = re.compile(r"<nav>.*</nav>")


@dataclass(frozen=True)
class Picture:
    """A picture is one figure of a page, which is drawn only when it is asked for."""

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


@dataclass(frozen=True)
class Player:
    label: str
    file: str
    """A WAV file, from the page's folder."""

    def uri(self, folder: Path) -> str:
        path = (folder / self.file).resolve()
        # A result is data, and must not make the page take in a file from elsewhere.
        sound = (
            path.read_bytes() if path.is_file() and path.is_relative_to(folder.resolve()) else b""
        )
        return "data:audio/wav;base64," + base64.b64encode(sound).decode()


@dataclass(frozen=True)
class Card:
    """A card shows one question in a line, with a link to its own page."""

    title: str
    verdict: str
    sentence: str
    figure: str
    link: str


@dataclass(frozen=True)
class Section:
    """A section is one titled part of a page, with its text, figures and tables."""

    title: str
    text: str = ""
    figures: Sequence[Picture] = ()
    tables: Mapping[str, Table] = field(default_factory=dict)
    """By the name of their files."""
    points: Sequence[str] = ()
    code: str = ""
    in_terminal: bool = False
    """And in a notebook: it is more than detail."""
    cards: Sequence[Card] = ()
    players: Sequence[Player] = ()

    def __post_init__(self) -> None:
        vars(self)["tables"] = {name: table for name, table in self.tables.items() if table.rows}

    @property
    def is_empty(self) -> bool:
        parts = self.figures, self.tables, self.points, self.cards, self.players
        return not (self.text or self.code or any(parts))


@dataclass(frozen=True)
class Page:
    """A page is a result as a reader sees it: a title, the conclusion, and sections."""

    title: str
    lead: str
    sections: Sequence[Section]
    verdict: str = ""
    grounds: str = ""
    """What the lead rests on, and how sure it is."""

    def __post_init__(self) -> None:
        vars(self)["sections"] = [section for section in self.sections if not section.is_empty]

    def write(self, folder: Path) -> None:
        self._write_html(folder)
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
        sections = [s for number, s in enumerate(self.sections) if number == 0 or s.in_terminal]
        return _compiled(templates.SUMMARY).render(page=self, sections=sections)

    def _write_html(self, folder: Path) -> None:
        """The pages that it links to get a link back, which they keep when they are drawn again."""
        path, sections = folder / PAGE_FILE, [*self.sections, *self._terms()]
        html = _compiled(templates.PAGE).render(page=self, sections=sections, folder=folder)
        back = _WAY_BACK.search(path.read_text("utf-8", "replace")) if path.is_file() else None
        write_private(path, html.replace("<nav></nav>", back[0]) if back else html)
        for link in (card.link for section in self.sections for card in section.cards):
            if (part := folder / link).is_file():
                up = "../" * link.count("/") + PAGE_FILE
                way_back = f'<nav><a href="{up}">Back to the overview</a></nav>'
                write_private(part, _WAY_BACK.sub(way_back, part.read_text("utf-8", "replace")))

    def _terms(self) -> list[Section]:
        prose, cells = [self.verdict, self.lead, self.grounds], []
        for section in self.sections:
            prose += [section.title, section.text, *section.points]
            prose += [f"{card.verdict} {card.sentence} {card.figure}" for card in section.cards]
            for table in section.tables.values():
                cells += [cell for row in [table.header, *table.text_rows] for cell in row]
        terms = explained(" ".join(prose), cells)
        return [Section("Terms", points=terms)] if terms else []


@cache
def _compiled(template: str) -> jinja2.Template:
    return jinja2.Environment(autoescape=True, finalize=_shown).from_string(template)


def _shown(value: object) -> object:
    return printable(value) if type(value) is str else value
