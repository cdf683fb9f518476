"""Test how systems accept DataFrames and single rows."""

from io import BytesIO

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from unalike import InputError
from unalike.systems import Autoencoder, Classifier, EnergyRegressor, Schedule, conv_autoencoder, dense_autoencoder, fit

TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 4)), columns=list("abcd"))
SHORT_SCHEDULE = Schedule(1, 10)


@pytest.fixture(scope="module")
def autoencoder():
    system = dense_autoencoder(4, 2, [8])
    fit(system, TABLE, schedule=SHORT_SCHEDULE)
    return system


@given(column_order=st.permutations("abcde"), row_index=st.integers(0, 19))
def test_columns_are_selected_by_name_and_a_single_row_matches_its_batch(autoencoder, column_order, row_index):
    expected = autoencoder.encoder(torch.tensor(TABLE.to_numpy("float32"))).detach()
    table = TABLE.assign(e="a remark")[column_order]
    torch.testing.assert_close(autoencoder.encode(table), expected)
    assert autoencoder.scores(table) == autoencoder.scores(TABLE.to_numpy())
    for single_row in (
        table.iloc[row_index],
        table.iloc[[row_index]],
        TABLE.to_numpy()[row_index],
        TABLE.iloc[row_index].to_list(),
    ):
        torch.testing.assert_close(autoencoder.encode(single_row), expected[[row_index]])


def test_missing_column_error_names_the_column(autoencoder):
    with pytest.raises(InputError, match="lacks the columns 'c'"):
        autoencoder.encode(TABLE.rename(columns={"c": "C"}))
    with pytest.raises(InputError, match="lacks the columns 'c'"):
        autoencoder.encode(TABLE.rename(columns={"c": "C"}).iloc[0])


def test_state_dict_preserves_the_column_names(autoencoder):
    state_buffer, restored_system = BytesIO(), dense_autoencoder(4, 2, [8])
    torch.save(autoencoder.state_dict(), state_buffer)
    restored_system.load_state_dict(torch.load(BytesIO(state_buffer.getvalue()), weights_only=True))
    torch.testing.assert_close(restored_system.encode(TABLE[list("dcba")]), autoencoder.encode(TABLE))


def test_second_fit_selects_columns_by_name():
    y, weights = np.arange(20) % 2, []
    for second_table in (TABLE, TABLE[list("dcba")]):
        torch.manual_seed(0)
        system = Classifier(nn.Linear(4, 2))
        fit(system, TABLE, y, schedule=SHORT_SCHEDULE)
        fit(system, second_table, y, schedule=SHORT_SCHEDULE)
        weights.append(system.network.weight)
    torch.testing.assert_close(*weights)


def test_single_image_and_single_input_target_pair_are_batched():
    images, system = torch.rand(3, 1, 8, 8), conv_autoencoder((1, 8, 8))
    torch.testing.assert_close(system.reconstruct(images[1]), system.reconstruct(images)[[1]])
    regressor = EnergyRegressor(nn.Linear(4, 2), 2, (-5, 5), candidates=4)
    fit(regressor, TABLE, TABLE["a"], schedule=SHORT_SCHEDULE)
    batch_likelihoods = regressor.log_likelihood(TABLE, TABLE["a"], points=16)
    torch.testing.assert_close(
        regressor.log_likelihood(TABLE.iloc[3], TABLE["a"][3], points=16), batch_likelihoods[[3]]
    )


def test_rows_of_the_wrong_shape_raise(autoencoder):
    with pytest.raises(InputError, match="does not accept rows of shape"):
        autoencoder.encode(np.zeros(5))


def test_reconstruction_error_is_per_row_and_noise_free():
    projection = nn.Linear(2, 2, bias=False)
    projection.weight.data = torch.tensor([[1.0, 0.0], [0.0, 0.0]])
    system = Autoencoder(projection, nn.Identity(), noise=3.0)
    assert system.reconstruction_error([[5.0, 0.0], [1.0, 2.0], [0.0, -4.0]]).tolist() == [0, 2, 8]
    images, system = torch.rand(5, 2, 4, 4), conv_autoencoder((2, 4, 4))
    assert system.reconstruction_error(images).mean().sqrt() == pytest.approx(system.scores(images)["rmse"])
