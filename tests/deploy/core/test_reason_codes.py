import pytest

from safe_agent_deploy.core.reason_codes import Fault, ReasonCode, parse_reason


@pytest.mark.parametrize("code", ReasonCode)
def test_fault_text_parses_to_its_code(code):
    text = str(Fault(code, "detail: more"))
    assert parse_reason(text) == (code.value, None, code)
    assert parse_reason(f"stopped: {text}") == ("stopped", "stopped", code)


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("", ("", None, None)),
        ("stopped: on request", ("stopped", "stopped", None)),
        ("disarmed: reset; stale: old", ("disarmed", "disarmed", None)),
        ("speed: predicted cost 5 is above 4", ("speed", None, None)),
    ],
)
def test_reason_without_code(reason, expected):
    assert parse_reason(reason) == expected


def test_code_values_are_stable():
    assert set(ReasonCode) == {
        *("malformed", "not finite", "implausible", "stale", "unfamiliar", "frozen"),
        *("out of range", "hard limit", "network", "recovery", "shadow", "no answer", "bad answer"),
    }
