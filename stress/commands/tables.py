"""What the commands' tables and JSON have in common."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from stress.check.findings import Findings
from stress.setting import Setting


def make_table(*columns: str, numbers_from: int = 99) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for n, column in enumerate(columns):
        table.add_column(column, justify="right" if n >= numbers_from else "left", overflow="fold")
    return table


def print_counts(console: Console, table: Table) -> None:
    """A terminal too narrow for the table gets a sentence for each row, since a folded number reads as two."""
    if console.measure(table, options=console.options.update_width(1000)).maximum <= console.width:
        console.print(table)
        return
    for row, *cells in zip(table.rows, *(column.cells for column in table.columns), strict=True):
        named = list(zip(cells, table.columns, strict=True))
        names = ", ".join(str(cell) for cell, column in named if column.justify == "left")
        counts = ", ".join(f"{cell} {column.header}" for cell, column in named if column.justify == "right")
        console.print(f"{names}: {counts}" if names else counts, style=row.style)


def counts_of(found: Findings, setting: Setting) -> list[str]:
    races = f"{found.races:,}" if setting.checks_order else "n/a"
    return [f"{found.corrupt:,}", races, f"{found.leaked_pages:,}", f"{found.hung:,}"]


def print_story(console: Console, title: str, lines: list[str]) -> None:
    console.print(f"\n{title}", style="bold")
    for line in lines:
        console.print(f"  {line}", soft_wrap=True)


def setting_json(setting: Setting, seed: int) -> dict[str, Any]:
    return {"backend": setting.backend, "link": setting.link, "seed": seed, "order_checked": setting.checks_order}
