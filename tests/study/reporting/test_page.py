import io
import re
from html.parser import HTMLParser

import pytest
from rich.console import Console

from tests.study.reporting.samples import arm, detector, summary, trial
from trimnorm.study.reporting import contents, figures, page
from trimnorm.study.reporting.terminal import print_results
from trimnorm.tasks.metrics import TRAIN_LOSS


class Page(HTMLParser):
    def __init__(self, study):
        super().__init__()
        self.tags, self.links, self.ids, self.pieces = [], [], [], []
        self.source = page.render_report(study)
        self.feed(self.source)
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name.endswith(("src", "href"))]
        self.ids += [value for name, value in attrs if name == "id"]

    def handle_data(self, data):
        self.pieces.append(data)


def printed(study):
    console = Console(file=io.StringIO(), width=80)
    print_results(study, console)
    return console.file.getvalue()


def test_page_starts_with_the_verdict_has_every_part_and_loads_nothing():
    figure = {"arm": "control", "settings": {}, "step": None, "metrics": {"top1": 65.836}}
    shown = Page(
        summary(
            arm("control", [80.0, 70.0, 60.0]),
            arm("new", [82.0, 72.1, 61.9], varied={"threshold": 2}),
            arm("new", [81.0, 69.0, 60.0], varied={"threshold": 4}),
            paper={"source": "A paper", "note": "One run each.", "figures": [figure]},
        )
    )
    parts = ["verdict", "differences", "curves", "swept", "rankings", "final", "paper", "filtered"]
    assert [name for name in shown.ids if name in parts] == parts
    assert shown.tags.count("svg") == 1 + 4 + 4  # differences, curves, against the threshold
    assert all(link.startswith("#") and link[1:] in shown.ids for link in shown.links)
    assert "the paper's, not measured here: A paper. One run each." in shown.text
    assert "65.836" in shown.text
    links = re.findall(r'<a href="#(\w+)">([^<]+)</a>', shown.source)
    assert ("swept", "Swept values") in links
    assert all(f'<h2 id="{place}">{words}' in shown.source for place, words in links)


def test_users_text_stays_text_on_the_page_and_in_the_terminal():
    name = "<script>$x^$ [/b] 図\x1b[2J"
    failed = trial(name, 1, status="failed", error="<img src=x> [red]")
    study = summary(
        arm("control", [80.0, 81.0]), [trial(name, 0), failed], name=name, description=name
    )
    shown, text = Page(study), printed(study)
    assert not {"script", "img"} & set(shown.tags)
    assert name in shown.pieces
    assert "<script>$x^$ [/b] 図" in text
    assert "<img src=x> [red]" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("arms", "words"),
    [
        ([arm("control", ["pending"] * 2), arm("new", ["pending"] * 2)], "No trial has ended"),
        ([arm("control", ["running"]), arm("new", ["pending"])], "unfinished"),
        ([arm("control", ["failed"] * 2), arm("new", ["failed"] * 2)], "4 failed"),
        ([arm("control", ["diverged"]), arm("new", ["diverged"])], "Training diverged"),
        ([arm("control", [80.0])], "only one arm"),
        ([[detector("control", 0, 30)], [detector("new", 0, 0)]], "Mask AP"),
    ],
)
def test_thin_studies_still_get_a_report(arms, words):
    study = summary(*arms)
    assert words in Page(study).text
    assert words in " ".join(printed(study).split())


def test_twenty_arms_are_split_over_charts_that_each_show_the_control():
    scaled = [arm("scaled", [80.0], varied={"target_std": std}) for std in range(1, 13)]
    filtered = [arm("filtered", [80.0], varied={"threshold": limit}) for limit in range(2, 9)]
    (group,) = summary(arm("control", [80.0]), *scaled, *filtered).groups
    panels = [[one for _, one in panel.arms] for panel in figures.panels(group)]
    assert [len(panel) for panel in panels] == [7, 7, 8]
    assert all(panel[0] is group.baseline for panel in panels)
    assert [one for panel in panels for one in panel[1:]] == group.others


def test_each_list_is_varied_with_the_others_held_fixed():
    arms = []
    for size in (16, 64):
        condition = {"batch_size": size}
        arms.append(arm("control", [80.0], condition=condition))
        arms += [arm("new", [80.0], varied={"threshold": t}, condition=condition) for t in (2, 4)]
    found = [
        (
            variation.key,
            variation.title,
            variation.values,
            [series.label for series in variation.series],
        )
        for variation in figures.variations(summary(*arms))
    ]
    assert found == [
        ("threshold", "batch_size=16", [2, 4], ["control", "new"]),
        ("threshold", "batch_size=64", [2, 4], ["control", "new"]),
        ("batch_size", "", [16, 64], ["control", "new threshold=2", "new threshold=4"]),
    ]


def test_a_list_of_names_is_charted_by_name():
    study = summary(*(arm("control", [80.0], condition={"optimizer": o}) for o in ("sgd", "adamw")))
    (variation,) = figures.variations(study)
    assert ">adamw</text>" in figures.against_value(variation, study.deciding).svg


def test_an_exploding_loss_does_not_flatten_the_other_curves():
    losses = [2.0, 2.5, 1e30, None]
    history = [
        {"kind": "train", "step": 20 * step, "epoch": step / 5, "loss": loss}
        for step, loss in enumerate(losses, 1)
    ]
    study = summary(arm("control", [80.0]), [trial("new", 0, status="diverged", history=history)])
    (panel,) = figures.panels(study.groups[0])
    svg = figures.curves(study, panel, TRAIN_LOSS).svg
    assert "new (diverged)" in svg
    assert "logarithmic" not in svg


def test_a_page_that_leaves_trials_out_says_so(monkeypatch):
    monkeypatch.setattr(contents, "MAX_GROUPS", 2)
    study = summary(*(arm("control", ["pending"], condition={"lr": lr}) for lr in (1, 2, 3)))
    assert "too large for one page" in Page(study).text


def test_terminal_shows_clean_and_corrupted_data_side_by_side():
    clean, corrupted = {"corrupt_fraction": 0.0}, {"corrupt_fraction": 0.01}
    text = printed(
        summary(
            arm("control", [80.0, 81.0, 82.0], condition=clean),
            arm("new", [81.0, 80.0, 82.0], condition=clean),
            arm("control", [20.0, 21.0, 22.0], condition=corrupted),
            arm("new", [50.0, 52.0, 54.0], condition=corrupted),
        )
    )
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "new 81.00 ± 1.00 (better) 52.00 ± 2.00" in lines
    assert "depends on the network" in text


def test_peak_memory_and_the_step_guard_s_counts_are_on_the_page_and_in_the_terminal():
    guarded = arm("new", [80.0, 81.0], peak_memory=100 * 2**20)
    for one in guarded:
        one.history[-1]["step_guard"] = {"steps": 600, "skipped": 3, "dropped_targets": 7}
    study = summary(arm("control", [80.0, 82.0], peak_memory=400 * 2**20), guarded)
    for text in Page(study).text, " ".join(printed(study).split()):
        assert "400.0 MiB" in text
        assert "100.0 MiB (0.25×)" in text
        assert "new 1,200 0 6 14" in text
    assert "Peak memory" not in printed(summary(arm("stored before it was measured", [80.0])))


def test_a_curve_of_surviving_seeds_says_so():
    study = summary(arm("control", [80.0, 81.0]), arm("new", [90.0, "diverged"]))
    (panel,) = figures.panels(study.groups[0])
    assert "new (1 diverged)" in figures.curves(study, panel, TRAIN_LOSS).svg
