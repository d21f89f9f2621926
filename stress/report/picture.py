"""The first finding's timeline as an image that stands alone."""

import textwrap
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from stress.check.run import Run
from stress.report import words
from stress.report.figure import focused
from stress.report.layout import MARGIN
from stress.report.markup import add, stylesheet
from stress.report.timeline import Timeline

WIDTH = 850
_LINE_HEIGHT = 19


def write_svg(path: Path | str, run: Run, title: str) -> None:
    """It paints its own background, so it can be read on any page, whichever colour scheme it follows."""
    timeline = Timeline(run)
    subject = timeline.subjects[0]
    drawn, svg = focused(timeline, subject, WIDTH), Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
    add(svg, "title", "", f"{title}: {words.summary(subject)}")
    add(svg, "style").text = stylesheet("figure")
    paper = add(svg, "rect", "paper", x=0.5, y=0.5, width=drawn.width - 1, rx=8)
    y = 6

    def write(classes: str, text: str, font_px: float) -> None:
        nonlocal y
        text = words.printable(text)
        length = int((drawn.width - 2 * MARGIN) / font_px / words.width_em(text) * len(text))
        for line in textwrap.wrap(text, length):
            y += _LINE_HEIGHT
            add(svg, "text", classes, line, x=MARGIN, y=y)

    write("headline", f"{title}: {words.heading(subject).lower()}", 17)
    missing = subject.finding and subject.finding.missing
    write("prose", f"Missing ordering: {missing}." if missing else words.summary(subject), 13)
    add(svg, "g", transform=f"translate(0 {y + 8})").extend((drawn.body, drawn.names))
    y += drawn.height
    write(
        "small",
        f"Colours: requests. ○: queued. Grey arrows: messages. {drawn.note}",
        10.5,
    )
    height = y + MARGIN
    paper.set("height", str(height - 1))
    svg.attrib |= {"width": str(drawn.width), "height": str(height), "viewBox": f"0 0 {drawn.width} {height}"}
    Path(path).write_bytes(f"{tostring(svg, 'unicode')}\n".encode())
