import pytest

from trimnorm.common.words import count, listed


@pytest.mark.parametrize(
    ("names", "text"),
    [("a", "a"), ("ab", "a and b"), ("abc", "a, b and c"), ("abcd", "a, b and 2 more")],
)
def test_a_list_never_ends_in_one_more(names, text):
    assert listed(list(names), most=3) == text


def test_a_noun_agrees_with_its_count():
    assert [count(1, "batch"), count(2, "batch")] == ["1 batch", "2 batches"]
    assert count(1200, "input") == "1,200 inputs"
