"""A hook for MkDocs, which fills the commands' reference with their own help."""

from typer.testing import CliRunner

from trimnorm.cli import app


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri != "reference/commands.md":
        return markdown
    for command in app.registered_commands:
        name = command.callback.__name__
        shown = CliRunner().invoke(app, [name, "--help"], prog_name="trimnorm", terminal_width=88)
        markdown += f"\n\n## {name}\n\n```text\n{shown.output}```\n"
    return markdown
