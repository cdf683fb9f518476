"""Parsing and preprocessing of new rows by a saved model."""

import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import unalike
from tests.data.helpers import load_data
from unalike.data import preprocessing
from unalike.data.images import ImageFiles
from unalike.inference.predictor import Predictor, get_pretrained_preprocessing
from unalike.models.architectures import Architecture
from unalike.serialization.storage import serialize_predictor

pytestmark = pytest.mark.filterwarnings("ignore:Missing cells|Cells with a value")
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "serialization/format_1"
HEADER = "income;weight;born;town;member"
CELLS_BY_COLUMN = [
    ["8.200", "950", "1.234.500", "12,5", "unknown", "refused", "", "NA"],
    ["12,5 kg", "1,250 kg", "70", "<5 kg", "?", ""],
    ["03/04/45", "25/12/99", "01/02/2003", "2020-05-06", "never", "43000", ""],
    ["01", "1", "Oslo", "OSLO", "Lima", "NA", ""],
    ["true", "FALSE", "yes", "0", ""],
]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """The directory of a saved model with random weights, which suffice to test parsing."""
    model_directory, rng = tmp_path_factory.mktemp("model"), np.random.default_rng(0)
    lines = [f"{HEADER};label"]
    for i in range(60):
        income = "unknown" if i % 8 == 0 else f"{rng.integers(500, 9000):,}".replace(",", ".")
        weight = "<5 kg" if i == 3 else f"{rng.integers(5, 90)},{i % 10} kg"
        town, member = ["01", "Oslo", "Bern"][i % 3], ["true", "false"][i % 2]
        lines.append(f"{income};{weight};{1 + i % 28}/{1 + i % 12}/{40 + i};{town};{member};{'ab'[i % 2]}")
    (model_directory / "train.csv").write_text("\n".join(lines))
    data, architecture = load_data(str(model_directory / "train.csv")), Architecture("mlp")
    preprocessing_config = preprocessing.fit_preprocessing(data.features, data.columns, np.arange(60))
    torch.manual_seed(0)
    model = Predictor(
        architecture,
        architecture.build(preprocessing.get_input_shape(preprocessing_config), 2),
        data.columns,
        preprocessing_config,
        data.classes,
    )
    for name, content in serialize_predictor(model).items():
        (model_directory / name).write_bytes(content)
    return model_directory


@pytest.fixture(scope="module")
def model(model_directory):
    return unalike.load(model_directory)


def write_csv(model_directory, *lines, header=HEADER):
    (model_directory / "new.csv").write_text("\n".join([header, *lines]) + "\n")
    return model_directory / "new.csv"


@settings(max_examples=12)
@given(rows=st.lists(st.tuples(*map(st.sampled_from, CELLS_BY_COLUMN)), min_size=2, max_size=5))
def test_single_row_predictions_match_batch_predictions(model_directory, model, rows):
    lines = [";".join(row) for row in rows]
    batch_probabilities = model.predict_proba(write_csv(model_directory, *lines))
    single_row_probabilities = pd.concat([model.predict_proba(write_csv(model_directory, line)) for line in lines])
    np.testing.assert_allclose(single_row_probabilities, batch_probabilities, atol=1e-6)


def test_single_row_is_parsed_with_the_training_formats(model_directory, model):
    encoded_rows = model.read(write_csv(model_directory, "8.200;1,250 kg;03/04/45;01;yes"))
    assert encoded_rows.examples.iloc[0, :3].tolist() == [
        8200,
        1.25,
        (pd.Timestamp("1945-04-03") - pd.Timestamp(0)).days,
    ]
    assert encoded_rows.notes == []
    frame = pd.DataFrame([[8200, 1.25, pd.Timestamp("1945-04-03"), 1, True]], columns=HEADER.split(";"))
    assert np.array_equal(model.read(frame).inputs.values, encoded_rows.inputs.values)


@pytest.mark.parametrize(
    ("lines", "column_formats", "expected"),
    [
        (["8.125;7;;;", "950.5;7;;;"], {"income": "number:decimal-point"}, 8.125),
        (["1;7;01/02/1970;;", "1;7;01/25/1970;;"], {"born": "date:month-first"}, 1),
    ],
)
def test_conflicting_column_format_requires_an_override(model_directory, model, lines, column_formats, expected):
    with pytest.raises(unalike.InputError, match="could be read in two ways"):
        model.read(write_csv(model_directory, *lines))
    assert (
        model.read(write_csv(model_directory, *lines), columns=column_formats)
        .examples[next(iter(column_formats))]
        .iloc[0]
        == expected
    )


def test_different_measurement_unit_is_rejected(model_directory, model):
    with pytest.raises(unalike.InputError, match="row 2 has '30 lb'"):
        model.read(write_csv(model_directory, "1;30 lb;;;"))


def test_predict_keeps_every_row_and_counts_missing_and_unseen_values(model_directory, cli):
    path = write_csv(
        model_directory, "950;7;;Oslo;no", "NA;NA;NA;NA;NA", "", ";;;;", HEADER, "refused;7;;Lima;maybe", ""
    )
    output = cli("predict", model_directory, path, "--out", "out.csv", "--proba")
    assert "Missing cells (12): all 4 in 'born', 2 in 'income'" in output
    assert "unseen or rare in training (3): 1 in 'income', 1 in 'town', 1 in 'member'. Examples: 'refused'" in output
    probabilities = pd.read_csv("out.csv")["probability_a"]
    assert (len(probabilities), probabilities[1]) == (4, pytest.approx(probabilities[2]))


def test_overwriting_preserves_file_permissions(model_directory, cli):
    Path("out.csv").touch(0o600)
    cli("predict", model_directory, model_directory / "train.csv", "--out", "out.csv", "--overwrite")
    assert (Path("out.csv").stat().st_mode & 0o777, len(pd.read_csv("out.csv"))) == (0o600, 60)


def test_dataframe_index_is_preserved_and_unseen_missing_values_warn(model_directory, model):
    frame = pd.read_csv(model_directory / "train.csv", sep=";", dtype=str)
    shuffled_frame = frame.sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(
        model.predict_proba(shuffled_frame).sort_index(), model.predict_proba(frame), atol=1e-6
    )
    with pytest.warns(UserWarning, match="all 60 in 'weight'"):
        model.predict(frame.assign(weight=None))


def iter_field_paths(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in items:
        yield *path, key
        yield from iter_field_paths(child, (*path, key))


def test_load_rejects_every_missing_or_invalid_metadata_field(model_directory, tmp_path):
    valid_metadata = json.loads((model_directory / "model.json").read_text())
    (tmp_path / "model.safetensors").write_bytes((model_directory / "model.safetensors").read_bytes())
    for *parent_keys, key in iter_field_paths(valid_metadata):
        for is_removed in {False, isinstance(key, str)}:
            container = modified_metadata = deepcopy(valid_metadata)
            for parent_key in parent_keys:
                container = container[parent_key]
            container.pop(key) if is_removed else container.__setitem__(key, [[]])
            (tmp_path / "model.json").write_text(json.dumps(modified_metadata))
            with pytest.raises(unalike.InputError, match=r"model\.json"):
                unalike.load(tmp_path)


def test_format_1_model_infers_formats_per_file(tmp_path):
    model, rows = unalike.load(FORMAT_1_DIRECTORY), pd.read_csv(FORMAT_1_DIRECTORY / "rows.csv", dtype={"town": str})
    rows = rows.assign(size=rows["size"].round(3), day=pd.to_datetime(rows["day"]))
    for options in ({"sep": ";", "decimal": ",", "date_format": "%d/%m/%y"}, {"date_format": "%m/%d/%Y"}):
        rows.to_csv(tmp_path / "rows.csv", index=False, **options)
        assert np.array_equal(model.predict_proba(tmp_path / "rows.csv"), model.predict_proba(rows))


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("image_size", [(61, 90), (75, 50)])
def test_image_preprocessing_matches_timm(crop_mode, image_size, tmp_path, monkeypatch):
    pretrained_config = Architecture("test_resnet").get_pretrained_config()
    config = {key: pretrained_config[key] for key in ("mean", "std", "interpolation")}
    config |= {"input_size": (3, 32, 32), "crop_pct": 0.8, "crop_mode": crop_mode}
    monkeypatch.setattr(Architecture, "get_pretrained_config", lambda _: config)
    image = Image.fromarray(np.random.default_rng(0).integers(60, 200, (*image_size, 3), np.uint8))
    image.save(tmp_path / "image.png")
    preprocessing_config, expected = (
        get_pretrained_preprocessing(Architecture("test_resnet"), None),
        timm.data.create_transform(**config)(image),
    )
    for pixels, tolerance in (
        (ImageFiles((tmp_path / "image.png",)), 1e-5),
        (np.array(image).transpose(2, 0, 1)[None], 0.03),
    ):
        actual = preprocessing.apply_preprocessing(pixels, preprocessing_config)[np.arange(1)][0]
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
