import pytest
from helpers import refused
from hypothesis import given, settings
from hypothesis import strategies as st

import multiquant as mq

PARTS = ["int8", "uint4", "binary", "ternary", "dorefa2", "float", "channel", "group32", "token", "dynamic", "last"]
PARTS += ["ema(0.9)", "percentile(99.5)", "mse", "learned", "fixed(-1e-3,6)", "stochastic", "pow2", "full", "narrow"]


def test_order_case_and_spaces_do_not_matter():
    spec = mq.Spec.parse(" INT4 / Pow2/ fixed( -1, 2.5 ) /CHANNEL")
    assert spec == mq.Spec("int", 4, "channel", range="fixed", range_args=(-1.0, 2.5), pow2=True)
    assert str(spec) == "int4/channel/fixed(-1,2.5)/pow2"


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PARTS) | st.text("int8/(),.-e x", max_size=8), min_size=1, max_size=4))
def test_any_text_is_refused_or_parses_back(parts):
    try:
        spec = mq.Spec.parse("/".join(parts))
    except mq.Error:
        return
    assert mq.Spec.parse(str(spec)) == spec


@pytest.mark.parametrize("text", ["ternary/group32", "uint4/narrow/ema(0.9)/stochastic", "int8/full/fixed(-1e-3,6)"])
def test_a_good_spec_parses_back(text):
    """The test above would pass if all texts were refused."""
    assert mq.Spec.parse(str(mq.Spec.parse(text))) == mq.Spec.parse(text)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("unit8", "'uint8'"),
        ("int8/chanel", "'channel'"),
        ("int8/grup64", "'group64'"),
        ("int8/percentil(99)", "'percentile'"),
        ("int1", "binary"),
        ("uint17", "2 to 16"),
        ("int8/ema/last", "both 'ema' and 'last'"),
        ("int8/group0", "group32"),
        ("int8/token", "/dynamic"),
        ("int8/narrow", "uintN"),
        ("uint8/full", "intN"),
        ("int8/fixed(2,1)", "lower one first"),
        ("int8/fixed(nan,1)", "finite"),
        ("int8/fixed(a,b)", "'a,b'"),
        ("int8/ema(1)", "below 1"),
        ("binary/learned", "mean"),
        ("binary/fixed(0,1)", "opposite"),
        ("ternary/stochastic", "int2/fixed(-1,1)"),
        ("dorefa2/channel", "no options"),
    ],
)
def test_a_bad_spec_is_explained(text, phrase):
    with refused(ValueError, phrase):
        mq.Spec.parse(text)
