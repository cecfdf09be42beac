import pytest

from bids_wrapi.errors import UsageError
from bids_wrapi.preprocessing.glm.contrasts import parse_contrasts


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("face-house", {"face": 1, "house": -1}),
        ("a - (b + c) / 2", {"a": 1, "b": -0.5, "c": -0.5}),
        ("-a*2 + .5*b + B", {"a": -2, "b": 1.5}),
        ("2back \N{MINUS SIGN} in + go.left", {"2back": 1, "in": -1, "go.left": 1}),
        ("'2-back' - \"0\" + `a:b`", {"2-back": 1, "0": -1, "a:b": 1}),
        ("1/4 * x2 + x1 - x1", {"x2": 0.25}),
    ],
)
def test_parse_contrasts_returns_weights(expression, expected):
    assert parse_contrasts([f"name: {expression}"]) == {"name": expected}


@pytest.mark.parametrize(
    "text", ["a-b", "c:", "c:a*b", "c:a/0", "c:a+1", "c:1-2", "c:a-a", "c:a b", "c:f(a)", "c:a>b"]
)
def test_parse_contrasts_rejects_invalid_expression(text):
    with pytest.raises(UsageError, match="is invalid"):
        parse_contrasts([text])


def test_parse_contrasts_rejects_repeated_name():
    with pytest.raises(UsageError, match="earlier contrast"):
        parse_contrasts(["c:a", "C:b"])
