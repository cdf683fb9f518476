"""Tests of `attach`, `capture` and `diversify` under `torch.compile` and `torch.export`."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import unalike
from tests.references import compute_relative_error
from tests.regularization.helpers import (
    SmallClassifier,
    compute_expected_gradients,
    compute_gradients,
    copy_and_attach,
    create_batch,
    flatten_gradients,
)


@pytest.fixture(autouse=True)
def _reset_compiler():
    # Restore the configuration of a process that has not called `attach` yet.
    torch._dynamo.config.skip_nnmodule_hook_guards = True
    torch._dynamo.config._config["skip_nnmodule_hook_guards"].default = True
    torch.compiler.reset()


def compile_model(model, backend="aot_eager"):
    return torch.compile(model, backend=backend, fullgraph=True)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_fullgraph_compilation_matches_eager_gradients(backend, device):
    model = SmallClassifier().to(device)
    assert (
        compute_relative_error(
            compute_gradients(compile_model(copy_and_attach(model), backend)), compute_gradients(copy_and_attach(model))
        )
        < 1e-5
    )


def test_attach_and_remove_take_effect_after_compilation():
    model = SmallClassifier()
    baseline_gradients, expected = compute_gradients(model), compute_expected_gradients(model)
    compiled_model = compile_model(model)
    assert compute_relative_error(compute_gradients(compiled_model), baseline_gradients) < 1e-5
    attachment = unalike.attach(compiled_model)
    assert compute_relative_error(compute_gradients(compiled_model), expected) < 1e-5
    attachment.remove()
    assert compute_relative_error(compute_gradients(compiled_model), baseline_gradients) < 1e-5


def test_graph_compiled_without_hooks_is_not_reused():
    model = SmallClassifier()
    attached_model = copy_and_attach(model)
    compute_gradients(compile_model(model))
    assert (
        compute_relative_error(compute_gradients(compile_model(attached_model)), compute_expected_gradients(model))
        < 1e-5
    )


def test_hook_guards_apply_to_other_threads():
    model = SmallClassifier()
    attached_model = copy_and_attach(model)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(lambda: compute_gradients(compile_model(model))).result()
        actual = executor.submit(lambda: compute_gradients(compile_model(attached_model))).result()
    assert compute_relative_error(actual, compute_expected_gradients(model)) < 1e-5


def test_new_strength_or_model_instance_does_not_recompile():
    model = SmallClassifier()
    compute_gradients(compile_model(copy_and_attach(model)))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for strength in (0.1, 0.2):
            attached_model = copy_and_attach(model)
            unalike.attachments(attached_model)[0].strength = strength
            assert (
                compute_relative_error(
                    compute_gradients(compile_model(attached_model)),
                    compute_expected_gradients(model, strength=strength),
                )
                < 1e-5
            )


def test_dynamic_batch_sizes_match_eager_gradients():
    model = copy_and_attach(SmallClassifier())
    compiled_model = compile_model(model)
    for row_count in (24, 9, 17):
        assert (
            compute_relative_error(compute_gradients(compiled_model, row_count), compute_gradients(model, row_count))
            < 1e-5
        )


def test_compiled_diversify_survives_garbage_collection():
    class InlineDiversifyClassifier(SmallClassifier):
        def forward(self, x):
            return self.head(unalike.diversify(self.act(self.first(x))))

    model = InlineDiversifyClassifier()
    compiled_model = compile_model(model)
    for _ in range(2):
        assert compute_relative_error(compute_gradients(compiled_model), compute_expected_gradients(model)) < 1e-5
        gc.collect()


def test_capture_compiles_once():
    model = SmallClassifier()
    x, y = create_batch()

    def compute_capture_gradients(forward):
        model.zero_grad()
        with unalike.capture(model, "act") as features:
            loss = nn.functional.cross_entropy(forward(x), y)
        (loss + unalike.functional.wld_logdet(features["act"])).backward()
        return flatten_gradients(model)

    compiled_model = compile_model(model)
    compiled_model(x)
    compute_capture_gradients(compiled_model)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert (
            compute_relative_error(compute_capture_gradients(compiled_model), compute_capture_gradients(model)) < 1e-5
        )


def test_export_omits_the_penalty_gradient():
    model = copy_and_attach(SmallClassifier())
    x = create_batch()[0]
    program = torch.export.export(model, (x,))
    assert "unalike" not in program.graph_module.code
    assert torch.equal(program.module()(x), model(x))
