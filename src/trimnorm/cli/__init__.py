"""The `trimnorm` command. Each subcommand imports what it needs only when it runs."""

import io
import sys

import typer

from trimnorm.cli import bench, doctor, formats, inspect, presets, report, sweep
from trimnorm.errors import UserError

app = typer.Typer(
    help="Train PyTorch models in less memory and through bad data, and ship them in narrow "
    "formats. Each takes a line or two of Python; these commands supply the evidence.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_STUDIES = sweep.sweep, presets.presets, report.report
for command in (*_STUDIES, inspect.inspect, formats.formats, bench.bench, doctor.doctor):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as stderr does, whatever the encoding
    try:
        app(prog_name="trimnorm")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
