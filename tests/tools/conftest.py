from tests.surgery.conftest import _only_expected_advice  # noqa: F401
