"""The figures of `kernlane bench`, for the terminal."""

from kernlane.measure.sheet import Figures, Row, Sheet
from kernlane.model.results import State
from kernlane.report.summary import Cell, Table

_HEADER = ["floor µs", "µs", "× ours", "host µs", "new shape", "first call s", "scratch MiB", "dropped"]


def figures_table(sheet: Sheet) -> Table:
    card = sheet.gpu
    if rates := sheet.rates:
        card += f", {rates.bytes_per_microsecond / 1e6:.2f} TB/s"
        card += f", {rates.flops_per_microsecond / 1e6:.0f} TFLOP/s"
    return Table([card, *_HEADER], [[line for row in sheet.rows.values() for line in _lines(row)]])


def _lines(row: Row) -> list[list[Cell]]:
    if not row.ours:
        return [[Cell(row.name), Cell("failed", State.FAILED)]]
    floor, dropped = _shown(row.floor_microseconds or None, 1), _shown(row.dropped_samples or None, 0)
    lines = [[row.name, floor, *_figures(row.ours, row.ours), dropped]]
    lines += [[f"· {name}", "", *_figures(peer, row.ours)] for name, peer in (row.peers or {}).items()]
    return [list(map(Cell, line)) for line in lines]


def _figures(figures: Figures, ours: Figures) -> list[str]:
    return [
        _shown(figures.microseconds, 1),
        "" if figures is ours else _shown(figures.microseconds / ours.microseconds, 2),
        _shown(figures.host_microseconds, 0),
        _shown(figures.new_shape_host_microseconds, 0),
        _shown(figures.first_call_seconds, 1),
        _shown(figures.scratch_bytes and figures.scratch_bytes / 2**20, 0),
    ]


def _shown(value: float | None, decimals: int) -> str:
    return "" if value is None else f"{value:,.{decimals}f}"
