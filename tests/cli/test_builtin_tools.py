from datetime import UTC, datetime

import pytest

from clickpen.cli.builtin_tools import calculator, clock


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("1234 * 5678", "7006652"),
        (" 12 \u00d7 3 \u00f7 4", "9"),
        ("0.1 + 0.2", "0.3"),
        ("-(2 + 3) ** 2", "-25"),
        ("1 + 2^10", "1025"),
        ("2**64 + 1", "18446744073709551617"),
        ("1 / 3", "0.333333333333333"),
        ("7 // 2 + 7 % 2", "4"),
        ("round(sqrt(2), 3) + abs(-1)", "2.414"),
    ],
)
def test_calculator_is_right(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("__import__('os').getcwd()", ValueError),
        ("'a' * 9", ValueError),
        ("1,234 * 2", ValueError),
        ("2 +", ValueError),
        ("(-8) ** 0.5", ValueError),
        ("1+" * 300 + "1", ValueError),
        ("9**9**9", OverflowError),
        ("0.5**-9**9", OverflowError),
        ("1e999", OverflowError),
        ("1 / 0", ZeroDivisionError),
    ],
)
def test_calculator_runs_no_code_and_no_endless_sum(expression, error):
    with pytest.raises(error):
        calculator(expression)


def test_clock_tells_the_time_in_a_zone():
    before = datetime.now(UTC).replace(microsecond=0)
    told = datetime.strptime(clock("UTC"), "%A, %Y-%m-%d %H:%M:%S UTC").replace(tzinfo=UTC)
    assert before <= told <= datetime.now(UTC)
    assert clock("Asia/Tokyo").endswith(" JST")
