import shutil
import string
import subprocess

import pytest

from tests.report.texts import AWKWARD
from trimnorm.common.tables import Cell, Table, numeric
from trimnorm.report.latex import escape, latex_table


def test_a_table_has_booktabs_rules_bold_figures_and_details_below():
    rows = [[Cell("a_b"), Cell("−1.00", "best bad", "(−2 to −0.5)")], [Cell("[c"), Cell("5%")]]
    lines = latex_table(Table("", [Cell("Arm"), numeric("R²")], rows), ["one\ntwo"]).splitlines()
    assert lines[0] == "% one two"
    assert lines[2:-1] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"Arm & R\textsuperscript{2} \\",
        r"\midrule",
        r"a\_b & \textbf{\boldmath $-$1.00} \\",
        r" & {\scriptsize ($-$2 to $-$0.5)} \\",
        r"{[}c & 5\% \\",
        r"\bottomrule",
        r"\end{tabular}%",
    ]


def test_signs_that_would_join_or_run_are_spelt_out():
    assert escape(r"\x{*}--^^M") == (
        r"\textbackslash{}x\{{*}\}-{}-\textasciicircum{}\textasciicircum{}M"
    )
    assert escape("Λσé図") == r"$\Lambda$$\sigma$\'{e}\trimnormletter{図}{56F3}"


def test_columns_that_do_not_fit_go_into_another_tabular_with_the_rows_names():
    headings = [Cell("Arm"), *(numeric(f"m{index}") for index in range(12))]
    text = latex_table(Table("", headings, [[Cell("mine"), *[Cell("10.000 ± 1.000")] * 12]]))
    assert text.count(r"\toprule") == text.count("\nmine &") == 2
    assert text.count("10.000") == 12


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("preamble", ["", r"\usepackage[T1]{fontenc}"])
def test_any_text_compiles(tmp_path, preamble):
    letters = [
        chr(code) for code in (*range(0x500), *range(0x1E00, 0x1F00), *range(0x2000, 0x2300))
    ]
    texts = [*AWKWARD, *string.punctuation, *("".join(letters[at::40]) for at in range(40))]
    rows = [[Cell(text), Cell(text, "best", text)] for text in texts]
    headed = Table("", list(map(Cell, AWKWARD)), [list(map(Cell, AWKWARD))])
    tables = latex_table(Table("", [Cell("a"), Cell("b")], rows), AWKWARD) + latex_table(headed)
    (tmp_path / "tables.tex").write_text(tables, "utf-8")
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}{preamble}"
        r"\begin{document}\input{tables}\end{document}"
    )
    command = ["pdflatex", "-draftmode", "-halt-on-error", "-interaction=nonstopmode", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stdout[-2000:]
    assert b"Missing character" not in (tmp_path / "paper.log").read_bytes()
