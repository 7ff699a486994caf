import pytest

from bench_backends.core.planning.availability import missing_requirements


@pytest.mark.parametrize(
    ("modules", "reason"),
    [
        (("json",), None),
        (("json", "absent_a"), "needs absent_a, which is not installed"),
        (("absent_a", "json", "absent_b"), "needs absent_a and absent_b, which are not installed"),
    ],
)
def test_only_missing_modules_are_named(modules, reason):
    assert missing_requirements(modules) == reason
