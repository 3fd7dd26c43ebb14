"""Parsing, validation and serialization of the model card."""

import json
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from ecam import ModelError, limits
from ecam.model.model_card import (
    CARD_FORMAT_VERSION,
    EngineInfo,
    ExportInfo,
    ModelCard,
    OodStatistics,
    ReferenceOutput,
    ScreenInfo,
    StudyInfo,
    TrainingInfo,
)

MODEL_PATH = Path("model.onnx")
MINIMAL_CARD = ModelCard(("a", "b"), ("b",), "ecam", "resnet18", None)
COMPLETE_CARD = ModelCard(
    classes=("a", "b", "c"),
    positive=("b", "c"),
    architecture="cam",
    backbone="resnet18",
    working_height=308,
    logit_scale=0.7,
    logit_shift=-0.3,
    threshold=0.4,
    notes="café",
    training=TrainingInfo(
        cautions=("few patients",),
        study=StudyInfo(2, 0.9, 0.8, 0.85, None, None, 0.9, {"auc": (0.7, 1.0), "f1": None}),
        seed=0,
        train={"a": {"frames": 10, "patients": 2}},
        training_loss=((10, 0.5), (20, 0.25)),
    ),
    reference=ReferenceOutput((0.0, 0.5, -0.5), (0.25,) * 64),
    export=ExportInfo(
        "fp16", screen=ScreenInfo((640, 360), ((0.0, 0.5), (9.0, 9.0)), ((1, 2, 3, 4),), (0, 0, 9, 9), ("", "blurred"))
    ),
    engine=EngineInfo(
        "tensorrt",
        "10.13",
        rtx_only=False,
        system="Linux x86_64",
        targets=("sm_89",),
        profile=((1, 308, 224, 3), (1, 308, 458, 3), (2, 308, 696, 3)),
        fp16_convolutions=50,
        source_sha256="0",
        sha256="1",
        largest_screen=(4096, 2160),
    ),
    region_limit=0.9,
    familiarity=OodStatistics(1.4, (1.0, 2.0), ((1.0, 0.0), (0.0, 1.0))),
    int8=True,
)


def parse_modified_card(dotted_name, value):
    """Parse the JSON of `COMPLETE_CARD` after setting one field, such as `training.seed`, to `value`."""
    section = fields = json.loads(COMPLETE_CARD.to_json())
    *section_names, name = dotted_name.split(".")
    for section_name in section_names:
        section = section[section_name]
    section[name] = value
    return ModelCard.from_json(json.dumps(fields), MODEL_PATH)


@pytest.mark.parametrize("card", [MINIMAL_CARD, COMPLETE_CARD], ids=["minimal", "complete"])
def test_json_round_trip_preserves_card(card):
    text = card.to_json()
    assert json.loads(text)["format"] == CARD_FORMAT_VERSION
    assert ModelCard.from_json(text, MODEL_PATH) == card
    assert ModelCard.from_json(text.encode(), MODEL_PATH).to_json() == text


def test_json_round_trip_preserves_text_that_was_not_valid_utf8():
    card = structs.replace(MINIMAL_CARD, notes=b"caf\xe9".decode(errors="surrogateescape"))
    assert ModelCard.from_json(card.to_json(), MODEL_PATH) == card


def test_numpy_scalars_are_serialized_as_json_numbers():
    card = structs.replace(MINIMAL_CARD, logit_scale=np.float32(0.5), threshold=np.float64(0.25))
    parsed_card = ModelCard.from_json(card.to_json(), MODEL_PATH)
    assert (parsed_card.logit_scale, parsed_card.threshold) == (0.5, 0.25)


def test_feature_mean_is_stored_under_its_released_key():
    assert json.loads(COMPLETE_CARD.to_json())["familiarity"]["centre"] == [1.0, 2.0]


@pytest.mark.parametrize(
    ("dotted_name", "value"),
    [
        ("threshold", "0.5"),
        ("classes", "abc"),
        ("working_height", 308.5),
        ("int8", 1),
        ("training.seed", True),
        ("training.study.folds", None),
        ("export.precision", "fp8"),
        ("export.screen.size", [640]),
        ("engine.profile", [1]),
        ("familiarity.centre", ["1", "2"]),
    ],
)
def test_value_of_wrong_type_raises_error_that_names_the_field(dotted_name, value):
    with pytest.raises(ModelError, match=rf"^model\.onnx: model card: .*\$\.{dotted_name}\b"):
        parse_modified_card(dotted_name, value)


@pytest.mark.parametrize(
    ("dotted_name", "value"),
    [
        ("classes", ["b", "c", "c"]),
        ("positive", ["d"]),
        ("architecture", "vit"),
        ("backbone", "local-dir:weights"),
        ("working_height", 8),
        ("preparation", "center-crop"),
        ("logit_scale", 0),
        ("logit_shift", 1001),
        ("threshold", 1),
        ("region_limit", 0),
        ("familiarity.limit", 0),
        ("engine.profile", [[1, 0, 224, 3]] * 3),
    ],
)
def test_value_out_of_range_raises_error_that_names_the_field(dotted_name, value):
    with pytest.raises(ModelError, match=rf"^model\.onnx: model card: `{dotted_name}` must .*, got "):
        parse_modified_card(dotted_name, value)


@pytest.mark.parametrize("section", ["", "training.", "training.study.", "export.screen.", "engine.", "familiarity."])
def test_unknown_field_is_rejected(section):
    with pytest.raises(ModelError, match=r"unknown field `new_field`.*upgrade ecam"):
        parse_modified_card(f"{section}new_field", 1)


def test_missing_required_field_is_named():
    fields = json.loads(MINIMAL_CARD.to_json())
    del fields["backbone"]
    with pytest.raises(ModelError, match="missing required field `backbone`"):
        ModelCard.from_json(json.dumps(fields), MODEL_PATH)


@pytest.mark.parametrize("version", [0, CARD_FORMAT_VERSION + 1, "2", None])
def test_unsupported_format_version_is_rejected(version):
    with pytest.raises(ModelError, match=rf"`format` must be from 1 to {CARD_FORMAT_VERSION}, got {version!r}"):
        parse_modified_card("format", version)


@pytest.mark.parametrize("version", [1, 2])
def test_empty_sections_of_released_cards_parse_as_absent(version):
    fields = {
        "format": version,
        "classes": ["a", "b"],
        "positive": ["b"],
        "architecture": "ecam",
        "backbone": "resnet18",
        "working_height": None,
        **{section: {} for section in ("training", "reference", "export", "engine")},
    }
    assert ModelCard.from_json(json.dumps(fields), MODEL_PATH) == MINIMAL_CARD


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity", "1e999"])
def test_non_finite_number_is_rejected(number):
    text = COMPLETE_CARD.to_json().replace('"limit": 1.4', f'"limit": {number}')
    with pytest.raises(ModelError, match=f"numbers must be finite, got {number}"):
        ModelCard.from_json(text, MODEL_PATH)


@pytest.mark.parametrize(
    "text",
    ["", "[]", "null", '{"format": 2', b"\xff", "[" * 100_000],
    ids=["empty", "array", "null", "truncated", "not_utf8", "deeply_nested"],
)
def test_text_that_is_not_a_json_object_raises_model_error(text):
    with pytest.raises(ModelError, match=r"^model\.onnx: model card: "):
        ModelCard.from_json(text, MODEL_PATH)


def test_oversized_card_is_rejected():
    with pytest.raises(ModelError, match="exceeds the limit"):
        parse_modified_card("notes", "x" * limits.MAX_CARD_BYTES)


def test_with_threshold_preserves_region_logit_offset():
    expected_offset = COMPLETE_CARD.region_logit_offset
    card = COMPLETE_CARD.with_threshold(0.7)
    assert card.threshold == 0.7
    assert card.region_logit_offset == pytest.approx(expected_offset)


def test_replace_validates_fields_and_discards_cached_properties():
    assert COMPLETE_CARD.positive_mask.tolist() == [False, True, True]
    assert structs.replace(COMPLETE_CARD, positive=("a",)).positive_mask.tolist() == [True, False, False]
    with pytest.raises(ModelError, match="`threshold`"):
        structs.replace(COMPLETE_CARD, threshold=2)
