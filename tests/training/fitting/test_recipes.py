"""The mapping between a recipe's attributes and their keys in `run.json`."""

import json

import msgspec
import pytest

from ecam_training.fitting.recipes import RECIPES
from helpers.support import REPOSITORY_ROOT


def test_released_recipe_values_round_trip_with_the_same_keys_order_and_number_types():
    record = json.loads((REPOSITORY_ROOT / "tests/released/format2/interrupted/run.json").read_text())
    recipe = RECIPES["paper"].with_stored_values(record["recipe_values"])
    assert (recipe.learning_rate, recipe.logit_l2_weight, recipe.crop_candidate_count) == (2e-4, 0.08, 4)
    assert json.dumps(msgspec.to_builtins(recipe)) == json.dumps(record["recipe_values"])


def test_unknown_stored_key_is_rejected():
    with pytest.raises(KeyError, match="from_a_later_release"):
        RECIPES["default"].with_stored_values({"from_a_later_release": 1})
