"""Tables, bars and colours. A plain string in a cell is the user's, and is never markup."""

import os
from collections.abc import Iterable, Iterator

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ettprobe.journal.text import plain

MAX_ROWS = 12
GAP = 2
ALARM = "bold white on red"
_STATE_STYLES = {"finished": "green", "failed": "red", "running": "cyan"}

Row = Iterable[str | Text]


def console() -> Console:
    return Console(highlight=False, color_system=None if os.environ.get("NO_COLOR") else "auto")


def text_of(parts: Iterable[RenderableType], console: Console) -> str:
    with console.capture() as captured:
        for part in parts:
            console.print(part)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def styled(text: str, style: str = "") -> Text:
    return Text(plain(text), style)


def dim(text: str) -> Text:
    return styled(text, "dim")


def cell(content: str | Text) -> Text:
    return content if isinstance(content, Text) else styled(content)


def lines(texts: Iterable[str], style: str = "") -> Text:
    return Text("\n".join(map(plain, texts)), style)


def state(name: str) -> Text:
    return styled(name, _STATE_STYLES.get(name, "yellow"))


def heading(title: str, remark: str = "") -> Text:
    return Text.assemble("\n", (title, "bold"), "  " if remark else "", styled(remark))


def rest(hidden: int) -> Text:
    return dim(f"and {hidden:,} more in --json")


def more(hidden: int) -> Iterator[RenderableType]:
    if hidden > 0:
        yield indented(rest(hidden))


def indented(part: RenderableType, cells: int = 2) -> RenderableType:
    return Padding(part, (0, 0, 0, cells), expand=False)


def section(title: str, rows: Iterable[Row], sides: str = "") -> Iterator[RenderableType]:
    """Nothing, if there are no rows."""
    if found := list(rows):
        yield heading(title) if title else Text()
        yield table(found, sides)


def table(rows: Iterable[Row], sides: str = "", indent: int = 2) -> RenderableType:
    """`sides` has an l or r for each column. The last column wraps, as do long ones."""
    cells = [list(map(cell, row)) for row in rows]
    grid, columns = Table.grid(padding=(0, GAP)), max(map(len, cells), default=0)
    for index in range(columns):
        short = all(row[index].cell_len <= 24 for row in cells if index < len(row))
        is_right = sides[index : index + 1] == "r"
        grid.add_column(justify="right" if is_right else "left", overflow="fold", no_wrap=short)
    for row in cells:
        grid.add_row(*row)
    return indented(grid, indent)


def bar(cells: float, colour: str, console: Console) -> Text:
    if console.options.ascii_only:
        return Text("#" * round(cells), colour)
    whole, eighths = divmod(round(cells * 8), 8)
    return Text("█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip(), colour)


def room_beside(rows: list[list[str | Text]], console: Console) -> int:
    """The cells that a table of these rows leaves for one more column."""
    columns = range(max(map(len, rows)))
    widths = (max(cell(row[i]).cell_len for row in rows if i < len(row)) for i in columns)
    return console.width - 2 - sum(width + GAP for width in widths)
