"""The model card's warning for a model that is not shown to be better than chance."""

import pytest

from ecam.model.model_card import format_chance_warning


@pytest.mark.parametrize(("auc", "interval"), [(0.61, (0.52, 0.7)), (0.8, (0.45, 1)), (0.3, None)])
def test_low_auc_or_interval_including_chance_gives_a_warning(auc, interval):
    assert format_chance_warning(auc, interval, "out of fold")


@pytest.mark.parametrize(("auc", "interval"), [(0.8, (0.6, 0.9)), (None, None)])
def test_high_or_undefined_auc_gives_no_warning(auc, interval):
    assert not format_chance_warning(auc, interval, "out of fold")
