import pytest

from trimnorm.inspection.words import change


@pytest.mark.parametrize(
    ("ratio", "text"),
    [(0.75, "−25%"), (0.003, "−99.7%"), (0, "−100%"), (1 - 1e-8, "0%"), (1.997, "99.7%")],
)
def test_a_change_is_a_number_and_never_a_signed_bound(ratio, text):
    assert change(ratio) == text
