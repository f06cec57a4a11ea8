"""The page of a sensitivity: the verdict, the recovery curve and every layer."""

import math
from pathlib import Path

from matplotlib.ticker import MaxNLocator, PercentFormatter

from trimnorm.report import charts
from trimnorm.report.page import Figure, render_page
from trimnorm.simulation import text
from trimnorm.simulation.record import Record


def render_sensitivity(record: Record) -> str:
    """Return the self-contained HTML page."""
    return render_page(
        Path(__file__).with_name("templates") / "sensitivity.html",
        title=text.title(record),
        method=text.method(record),
        verdict=text.verdict(record),
        remedy=text.remedy(record),
        left_out=text.left_out(record),
        skip=text.skip_argument(record),
        curve=_curve(record),
        recovery=text.recovery_table(record),
        layers=text.layer_table(record),
    )


def _curve(record: Record) -> Figure:
    counts = [point["wide"] for point in record["recovery"]]
    scores = [
        math.nan if point["score"] is None else point["score"] for point in record["recovery"]
    ]
    limit = record["wide_score"] + record["tolerance"] * (-1 if record["higher_is_better"] else 1)
    quantity = "Score" if record["measure"] == "score" else "Change in the output"
    title = f"{quantity}, as the worst layers are left unrounded"
    with charts.chart(5.6, 3.4) as axes:
        colour = charts.COLOURS[3]
        axes.axhspan(
            record["wide_score"], limit, color=colour, alpha=0.15, label="within tolerance"
        )
        axes.plot(counts, scores, **charts.line_style(0))
        axes.axvline(record["needed"], color=colour, linestyle="dashed", label="enough")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if record["measure"] == "output":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_xlabel("Layers in full precision")
        axes.legend()
        return Figure(title, charts.to_svg(axes, title))
