import string
from xml.etree import ElementTree

from markdown_it import MarkdownIt

from tests.report.texts import AWKWARD
from trimnorm.common.tables import Cell, Table, numeric
from trimnorm.report.markdown import markdown_table


def test_a_parser_reads_back_every_text_as_text():
    texts = [*AWKWARD, *string.punctuation, "~~a~~", "a\\"]
    rows = [[Cell(text), Cell(text, "best", "(1 to 2)")] for text in texts]
    source = markdown_table(Table("", [Cell(AWKWARD[1]), numeric("B")], rows), f"Of {AWKWARD[4]}")
    page = MarkdownIt().enable(["table", "strikethrough"]).render(source)
    tree = ElementTree.fromstring(f"<div>{page}</div>")

    tags = {"div", "p", "table", "thead", "tbody", "tr", "th", "td", "strong"}
    assert {element.tag for element in tree.iter()} == tags
    assert (tree.find("p").text, tree.find(".//th").text) == (f"Of {AWKWARD[4]}", AWKWARD[1])
    for text, (plain, bold) in zip(texts, tree.find(".//tbody"), strict=True):
        assert plain.text == bold.find("strong").text == text.replace("\n", " ")
        assert (bold.get("style"), bold[0].tail) == ("text-align:right", " (1 to 2)")
