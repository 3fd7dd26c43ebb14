"""Validation of model cards that are read from untrusted JSON, and selection of a label."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ecam import ModelError
from ecam.model.model_card import ModelCard

CARD = ModelCard(("a", "b", "c"), ("b", "c"), "ecam", "resnet18", 308)
MODEL_PATH = Path("m")
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=3), children, max_size=3),
)


@given(st.sampled_from(sorted(json.loads(CARD.to_json()))), JSON_VALUES)
def test_card_with_any_value_in_one_field_is_usable_or_rejected(key, value):
    try:
        card = ModelCard.from_json(json.dumps(json.loads(CARD.to_json()) | {key: value}), MODEL_PATH)
    except ModelError as error:
        card, error_message = None, str(error)
    if card is None:
        assert error_message.startswith(f"{MODEL_PATH}: ")
    else:
        assert 0 <= card.score(np.zeros(len(card.classes))) <= 1


@given(st.binary() | JSON_VALUES.map(json.dumps))
def test_arbitrary_bytes_and_json_are_rejected(text):
    with pytest.raises(ModelError):
        ModelCard.from_json(text, MODEL_PATH)


def test_backbone_name_with_a_hub_prefix_is_rejected():
    with pytest.raises(ModelError, match="backbone"):
        ModelCard.from_json(CARD.to_json().replace("resnet18", "hf-hub:someone/model"), MODEL_PATH)


def test_label_is_positive_exactly_when_the_score_reaches_the_threshold():
    assert CARD.select_label(np.array([0.4, 0.25, 0.35]), 0.5) == "c"
    assert CARD.select_label(np.array([0.3, 0.1, 0.6]), 0.8) == "a"
