import json
from html.parser import HTMLParser

from tests.study.reporting.samples import arm, save, summary
from trimnorm.study.reporting.result import StudySummary
from trimnorm.study.reporting.summary import write_outputs


class Elements(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.found.append((tag, dict(attrs)))


def test_a_summary_prints_displays_and_converts_as_the_folders_files_have_it(tmp_path):
    study = summary(arm("control", [80.0, 70.0, 60.0]), arm('"<new>', [82.0, 72.1, 61.9]))
    result = StudySummary(write_outputs(save(study, tmp_path)), tmp_path)

    assert '“"<new>” is better than “control”' in str(result)
    assert str(result).endswith(f"Report: {tmp_path / 'report.html'}")

    # One element, so no style of the page reaches the notebook.
    ((tag, attributes),) = Elements(result._repr_html_()).found
    page = attributes["srcdoc"].replace('<base href="about:srcdoc">', "")
    assert (tag, page) == ("iframe", (tmp_path / "report.html").read_text("utf-8"))

    result.to_dict()["trials"][0]["settings"].clear()
    assert result.to_dict() == json.loads((tmp_path / "summary.json").read_bytes())
