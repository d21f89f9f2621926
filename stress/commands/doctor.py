"""`kvfence doctor`."""

from dataclasses import asdict

from stress.commands.options import JsonOption
from stress.commands.tables import make_table
from stress.commands.terminal import Terminal, print_json
from stress.doctor import examine


def run(as_json: JsonOption = False) -> None:
    checks = examine()
    if as_json:
        print_json({"checks": [asdict(check) for check in checks]})
        return
    table = make_table("part", "works", "detail")
    for check in checks:
        table.add_row(check.name, "yes" if check.works else "no", check.detail, style=None if check.works else "yellow")
    Terminal().print(table)
