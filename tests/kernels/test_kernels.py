import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import unalike
from tests import references
from tests.dispatch import MaxTensorSizeRecorder
from tests.references import compute_relative_error, compute_value_and_grad
from unalike import functional
from unalike.kernels import blockwise, cholesky, covariance, threads


@pytest.mark.parametrize("block_elements", [1, 50, 700])
def test_blockwise_backend_is_correct_and_memory_bounded_at_any_block_size(block_elements, monkeypatch):
    monkeypatch.setattr(blockwise, "_CPU_BLOCK_ELEMENTS", block_elements)
    h = 0.5 * torch.randn(23, 11)
    with MaxTensorSizeRecorder() as recorder:
        value, grad = blockwise.compute_similarity_sum(h, 10.0)
        matrix = blockwise.compute_similarity(h, 10.0)
        weighted_grad = blockwise.compute_similarity_gradient(h, torch.ones(11, 11), 10.0, 2.0)
    expected_value, expected_grad = compute_value_and_grad(references.wld_direct, h.double())
    assert recorder.max_element_count <= max(block_elements, h.numel())
    assert compute_relative_error(matrix, references.compute_similarity(h.double())) < 1e-6
    assert compute_relative_error(value, expected_value) < 1e-6
    assert max(compute_relative_error(grad, expected_grad), compute_relative_error(weighted_grad, expected_grad)) < 1e-5


def test_blocked_covariance_gradient_matches_reference(monkeypatch):
    monkeypatch.setattr(covariance, "_BLOCK_ELEMENTS", 40)
    h = torch.randn(30, 11, dtype=torch.float64)
    assert (
        compute_relative_error(
            compute_value_and_grad(functional.decov, h)[1], compute_value_and_grad(references.decov, h)[1]
        )
        < 1e-12
    )


@pytest.mark.parametrize("function", [functional.wld_direct, functional.wld_logdet])
def test_multithreaded_gradient_equals_single_threaded(function):
    h = torch.randn(250, 500)
    single_threaded_grad = compute_value_and_grad(function, h)[1]
    torch.set_num_threads(3)
    try:
        assert compute_relative_error(compute_value_and_grad(function, h)[1], single_threaded_grad) < 1e-5
    finally:
        torch.set_num_threads(1)


def test_kernels_run_in_dataloader_workers():
    batches = [torch.randn(200, 400) for _ in range(2)]
    expected = [functional.wld_direct(h) for h in batches]
    loader = torch.utils.data.DataLoader(batches, None, num_workers=1, collate_fn=functional.wld_direct)
    assert list(loader) == expected


def test_thread_pool_is_used_without_openmp(monkeypatch):
    monkeypatch.setattr(threads, "_gomp_parallel", None)
    test_multithreaded_gradient_equals_single_threaded(functional.wld_direct)


def test_worker_exception_propagates_to_caller(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with pytest.raises(ZeroDivisionError):
        threads.run_parallel(lambda start, _: 1 / (start - 5), task_count=8, estimated_seconds=1.0)


@given(st.integers(1, 70), st.integers(0, 99))
def test_sweep_inversion_matches_lapack(size, seed):
    factor = torch.randn(size, 2 * size, generator=torch.Generator().manual_seed(seed))
    matrix = (factor @ factor.T + torch.eye(size)).double()
    value, inverse = cholesky.compute_logdet(matrix.float(), True)
    assert compute_relative_error(value, matrix.logdet()) < 1e-5
    assert compute_relative_error(inverse, matrix.inverse()) < 1e-5
    assert cholesky.compute_logdet(-matrix.float(), True) is None


def test_kernels_run_without_writable_cache_directory(tmp_path):
    """A regular file occupies the path of every cache directory, which also prevents root from writing there."""
    package_copy = shutil.copytree(
        Path(unalike.__file__).parent, tmp_path / "unalike", ignore=shutil.ignore_patterns("__pycache__")
    )
    (blocking_file := package_copy / "kernels/__pycache__").touch()
    environment = os.environ | dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocking_file))
    code = "import torch, unalike; print(unalike.__file__, unalike.functional.wld_direct(torch.ones(2, 3)))"
    stdout = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert stdout == f"{package_copy / '__init__.py'} tensor(6.)\n"
