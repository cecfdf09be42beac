"""The parsers of bids_wrapi's option syntaxes."""

import re

from hypothesis import given
from hypothesis import strategies as st

from bids_wrapi.config import values

WORDS = st.text("abZ09", min_size=1, max_size=4)


@given(
    st.lists(
        st.sampled_from(["gm", ":", "=", ",", "|", "{", "}", "{subject}", ".tsv", " ", "/"])
    ).map("".join)
)
def test_parse_feature_gives_exactly_one_kind_or_raises(spec):
    try:
        feature = values.parse_feature(f"gm:{spec}")
    except ValueError:
        return
    assert feature.is_template + feature.is_manifest + bool(feature.entities) == 1
    assert values.parse_feature(str(feature)) == feature


@given(
    WORDS, st.dictionaries(WORDS, st.lists(WORDS, min_size=1).map(tuple), min_size=1), st.booleans()
)
def test_parse_feature_preserves_entities(name, entities, is_spaced):
    text = f"{name}:" + ",".join(f"{key}={'|'.join(labels)}" for key, labels in entities.items())
    feature = values.parse_feature(re.sub("([:,=|])", r" \1 ", text) if is_spaced else text)
    assert (feature.name, feature.entities) == (name, entities)
