"""Tests that require a CUDA device."""

import pytest
import torch

import unalike
from tests.functional.inputs import INPUT_FACTORIES, assert_matches_reference
from tests.references import compute_relative_error


@pytest.fixture(params=["torch", "triton"], autouse=True)
def _cuda_backend(request):
    unalike.use_cuda_kernels(request.param)
    yield
    unalike.use_cuda_kernels("torch")


class TestCuda:
    __test__ = torch.cuda.is_available()  # Without a GPU, pytest does not collect the class.

    def test_penalties_match_reference(self):
        for distribution in sorted(INPUT_FACTORIES.keys() - {"wide"}):
            assert_matches_reference("wld_logdet", INPUT_FACTORIES[distribution](130, 67), "cuda")
            assert_matches_reference("wld_blocks", INPUT_FACTORIES[distribution](130, 16), "cuda")
            assert_matches_reference("wld_direct", INPUT_FACTORIES[distribution](7, 701), "cuda")

    @pytest.mark.parametrize("name", ["wld-blocks", "wld-direct", "wld-logdet"])
    def test_cuda_graph_replays_regularized_gradient(self, name):
        h, g = torch.randn(64, 48, device="cuda", requires_grad=True), torch.randn(64, 48, device="cuda")

        def compute_gradient(h, g):
            return torch.autograd.grad(unalike.diversify(h, name), h, g)[0]

        with torch.cuda.stream(side_stream := torch.cuda.Stream()):
            compute_gradient(h, g)
        side_stream.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side_stream):
            actual = compute_gradient(h, g)
        h.data.normal_()
        graph.replay()
        assert compute_relative_error(actual, compute_gradient(h.cpu(), g.cpu())) < 1e-4
