"""The analysis of number formats as tables, charts and a page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from rich.console import Console

from trimnorm.common.files import write_file
from trimnorm.common.tables import Cell, Table, numeric, print_table
from trimnorm.errors import UserError
from trimnorm.formats.analysis import RANGE, SEARCHED, GaussianFit, best_std, fit_gaussian
from trimnorm.formats.catalog import USUAL_FORMATS
from trimnorm.report import charts
from trimnorm.report.charts import Line
from trimnorm.report.page import Figure, render_page

_USUAL_STDS = 0.0625, 0.25, 1, 1.5, 2, 4, 16
_NOTE = (
    "Computed for a Gaussian that is rounded to the nearest value, saturating. The signal is its "
    "variance; 6 dB are worth one bit. Where the range of σ within 1 dB is wide, the best σ wins "
    "by hundredths of a dB, and the format has none to prefer."
)


@dataclass(frozen=True)
class Quantity:
    """A figure of a fit: its heading, how to read and to write it, and its axis."""

    title: str
    of: Callable[[GaussianFit], float]
    write: Callable[[float], str]
    log: bool = False


SNR = Quantity("Signal-to-noise ratio (dB)", lambda fit: fit.snr, "{:z.2f}".format)
_QUANTITIES = (
    SNR,
    Quantity("Entropy (bits)", lambda fit: fit.entropy, "{:.2f}".format),
    Quantity(
        f"Representable values within mean ± {RANGE}σ",
        lambda fit: fit.values,
        lambda count: f"{count:,}" if count < 1e6 else _brief(count),
        log=True,
    ),
)


def report_formats(formats: Sequence[str], mean: float, stds: Sequence[float], out: Path) -> None:
    """Print the tables and write the page. Without formats or deviations, take the usual ones."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must name an .html file, got {out}")
    formats = list(dict.fromkeys(formats or ["float32", *USUAL_FORMATS, "int8", "int4"]))
    stds = stds or _USUAL_STDS
    tables, console = _tables(formats, mean, stds), Console(highlight=False)
    console.print(f"Mean {mean:g}. {_NOTE}\n")
    for table in tables:
        print_table(table, console)

    def curves(quantity: Quantity, stds: list[float]) -> list[Line]:
        return [
            Line(name, stds, [quantity.of(fit_gaussian(name, mean, x)) for x in stds], style=style)
            for style, name in enumerate(formats, 1)
        ]

    span, figures = (min(*stds, 2**-8), max(*stds, 2**8)), []
    for quantity in _QUANTITIES:
        lines = curves(quantity, list(np.geomspace(*span, 193)))
        with charts.chart(5.2, 3.2) as axes:
            std_axis(axes, span)
            is_positive = min(min(line.y) for line in lines) > 0
            charts.draw_lines(axes, lines, log=quantity.log and is_positive)
            figures.append(Figure(quantity.title, charts.to_svg(axes, f"{quantity.title}, by σ")))

    # Between two powers of two, the Gaussian meets a float's exponents at another phase.
    lines = curves(SNR, list(np.geomspace(1, 2, 33)))
    title = "Signal-to-noise ratio minus that at σ = 1 (dB)"
    with charts.chart(5.2, 3.2) as axes:
        axes.set_yscale("symlog", linthresh=0.01)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_xlabel("σ")
        charts.draw_lines(axes, [replace(x, y=[y - x.y[0] for y in x.y]) for x in lines])
        ripple = Figure(title, charts.to_svg(axes, title))

    page = render_page(
        Path(__file__).with_name("templates") / "formats.html",
        title=f"A Gaussian of mean {mean:g}, rounded",
        note=_NOTE,
        curves=figures,
        ripple=ripple,
        tables=tables,
    )
    write_file(out, page)
    print(f"Plots: {out}")


def std_axis(axes: Axes, span: tuple[float, float]) -> None:
    """Make the x axis one of σ: logarithmic, with ticks at powers of two."""
    axes.set_xscale("log", base=2)
    axes.set_xlim(span[0] / 1.1, span[1] * 1.1)
    axes.xaxis.set_major_formatter(lambda std, _: f"1/{1 / std:g}" if std < 1 else f"{std:g}")
    axes.xaxis.set_minor_formatter("")
    axes.set_xlabel("σ")


def _tables(formats: Sequence[str], mean: float, stds: Sequence[float]) -> list[Table]:
    """The best σ of each format, then each quantity by format and σ."""
    fits = {name: [fit_gaussian(name, mean, std) for std in stds] for name in formats}
    rows = []
    for name in formats:
        best = best_std(name, mean)
        low = "below " * (best.low <= 2.0**-SEARCHED) + _brief(best.low)
        high = "above " * (best.high >= 2.0**SEARCHED) + _brief(best.high)
        texts = name, _brief(best.std, 3), SNR.write(best.snr), f"{low} to {high}"
        rows.append([Cell(text) for text in texts])
    headings = map(numeric, ("Best σ", "dB there", "σ within 1 dB"))
    tables = [Table("The best σ", [Cell("Format"), *headings], rows)]

    columns = [Cell("Format"), *(numeric(f"σ={std:.4g}") for std in stds)]
    for quantity in _QUANTITIES:
        rows = [
            [Cell(name), *(Cell(quantity.write(quantity.of(fit))) for fit in row)]
            for name, row in fits.items()
        ]
        tables.append(Table(quantity.title, columns, rows))
    return tables


def _brief(value: float, digits: int = 2) -> str:
    """Write a number in few digits, such as 0.25, 140 or 2.1e9."""
    if 1e-4 <= value < 1e6:
        return f"{float(f'{value:.{digits}g}'):,g}"
    return np.format_float_scientific(value, digits - 1, trim="-", exp_digits=1).replace("+", "")
