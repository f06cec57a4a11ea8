"""The `trimnorm` command. Each subcommand imports what it needs only when it runs."""

import sys

import typer

from trimnorm.cli import bench, doctor, formats, inspect, presets, report, sweep
from trimnorm.errors import UserError

app = typer.Typer(
    help="Filtered and scaled batch norm: run studies, inspect models, time the kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_STUDIES = sweep.sweep, presets.presets, report.report
for command in (*_STUDIES, inspect.inspect, formats.formats, bench.bench, doctor.doctor):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="trimnorm")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
