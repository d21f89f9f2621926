"""One self-contained web page. It has no script, and its policy lets it load nothing."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from stress.check.findings import Access
from stress.check.run import Run
from stress.report import selection, words
from stress.report.figure import Figure, colour, focused
from stress.report.layout import Layout
from stress.report.markup import add, stylesheet
from stress.report.timeline import Subject, Timeline
from stress.search.result import counted

MAX_EVENTS = 400  # in the figure of the whole run
_WIDTHS = {"wide": 1120, "medium": 760, "narrow": 400}  # page.css shows the one that suits the window
_KEY = (
    "Colours are requests. A line runs from where an operation was queued (○) to its accesses. "
    "Grey arrows are messages, and yellow is a fault. Spacing is by step, not by time. Point at anything for details."
)


def write_html(path: Path | str, run: Run, title: str, steps: Sequence[object] = ()) -> None:
    """Each finding in words and as a timeline, then the schedule's `steps`, then the run around the first finding."""
    timeline, html = Timeline(run), Element("html", lang="en")
    _head(add(html, "head"), title)
    body = add(html, "body")
    header = add(body, "header")
    add(header, "h1", "", title)
    if run.fired:
        add(header, "span", "", "Fired: " + ", ".join(f"{name} ({n:,})" for name, n in sorted(run.fired.items())))
    if len(timeline.subjects) > 1:
        nav = add(header, "nav", "", f"{len(timeline.subjects)} kinds of finding:")
        for number, subject in enumerate(timeline.subjects, 1):
            add(nav, "a", "", words.heading(subject), href=f"#finding-{number}")
    main = add(body, "main")
    for number, subject in enumerate(timeline.subjects, 1):
        _subject(
            add(main, "section", "finding" if subject.finding else "clean", id=f"finding-{number}"), timeline, subject
        )
    if steps:
        section = add(main, "section", "more", id="schedule")
        add(section, "h2", "", f"The schedule, in {counted(len(steps), 'step')}")
        _list(section, list(map(str, steps)))
    if timeline.num_recorded:
        _whole(add(main, "section", "more", id="run"), timeline)
    Path(path).write_bytes(f"<!DOCTYPE html>\n{tostring(html, 'unicode', method='html')}\n".encode())


def _head(head: Element, title: str) -> None:
    css = stylesheet("figure", "page")
    digest = base64.b64encode(hashlib.sha256(css.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; img-src data:; base-uri 'none'; form-action 'none'"
    add(head, "meta", charset="utf-8")
    add(head, "meta", http_equiv="Content-Security-Policy", content=policy)
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "link", rel="icon", href="data:,")  # or a browser asks the server for one
    add(head, "title", "", title)
    add(head, "style").text = css


def _subject(section: Element, timeline: Timeline, subject: Subject) -> None:
    finding = subject.finding
    add(section, "h2", "", words.heading(subject))
    add(section, "p", "summary", words.summary(subject))
    if subject.accesses:
        cards = add(section, "div", "accesses")
        for number, access in enumerate(subject.accesses.values(), 1):
            _card(add(cards, "div", f"card {colour(timeline, access.request)}"), number, access)
    if finding is not None and finding.missing:
        add(add(section, "p", "missing"), "b", "", "Missing ordering: ").tail = words.printable(f"{finding.missing}.")
    if timeline.events:
        for name, width in _WIDTHS.items():
            drawn, figure = focused(timeline, subject, width), add(section, "figure", name)
            _svg(figure, drawn, words.summary(subject)).extend((drawn.body, drawn.names))
            add(figure, "figcaption", "", drawn.note)
        add(section, "p", "key", _KEY)
    if finding is not None and finding.history:
        details = add(section, "details")
        add(details, "summary", "", "The page's history, in words")
        _list(details, finding.history)


def _card(card: Element, number: int, access: Access) -> None:
    add(card, "span", "number", str(number))
    add(card, "b", "", access.actor).tail = words.printable(f" {access.verb}")
    facts = {
        "request": access.request,
        "page": None if access.page is None else f"{access.page} of {access.pool}",
        "layer": words.layer(access).removeprefix("layer "),
        "source": access.source,
    }
    table = add(card, "dl")
    for name, value in facts.items():
        if value:
            row = add(table, "div", name)
            add(row, "dt", "", name)
            add(row, "dd", "", value)


def _whole(section: Element, timeline: Timeline) -> None:
    subject = timeline.subjects[0]
    events = selection.surroundings(timeline, subject, MAX_EVENTS)
    title = "The whole run" if len(events) == len(timeline.events) else "All lanes, around the first figure"
    add(section, "h2", "", title)
    drawn, figure = Figure(timeline, Layout(timeline, subject, events, None)), add(section, "figure")
    sheet = add(add(figure, "div", "scroll", tabindex=0), "div")
    _svg(sheet, drawn, title).append(drawn.body)
    add(sheet, "svg", "pinned", width=drawn.left, height=drawn.height).append(drawn.names)
    add(figure, "figcaption", "", drawn.note)


def _svg(parent: Element, drawn: Figure, label: str) -> Element:
    box = f"0 0 {drawn.width} {drawn.height}"
    return add(parent, "svg", width=drawn.width, height=drawn.height, viewBox=box, role="img", aria_label=label)


def _list(parent: Element, lines: Sequence[str]) -> None:
    items = add(parent, "ol")
    for line in lines:
        add(items, "li", "", line)
