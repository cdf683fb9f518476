"""Tests of the migration tables, and of the 0.3.0 pickles that serialization/write_migration_fixtures.py wrote."""

import copy
import io
import pickle
import pickletools
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import safetensors.torch
import torch

import unalike
from tests.serialization import scenarios
from unalike import migrations, systems

RELEASE_DIRECTORY = Path(__file__).parent / "serialization" / "release_0_3_0"
FIXTURE_DIRECTORY = RELEASE_DIRECTORY / "object_graphs"
EXPECTED_OUTPUTS = safetensors.torch.load_file(FIXTURE_DIRECTORY / "expected_outputs.safetensors")
ATTACHED_MODEL_PATHS = sorted(RELEASE_DIRECTORY.rglob("attached_*.pt"))


def assert_matches_release(actual, name):
    torch.testing.assert_close(torch.as_tensor(actual).detach(), EXPECTED_OUTPUTS[name], rtol=1e-3, atol=1e-5)


def load_pickle(name):
    return torch.load(FIXTURE_DIRECTORY / name, weights_only=False)


def collect_attribute_names(root):
    """Return the instance attribute names in the pickle of `root`, by the `migrations` path of their class."""
    names_by_path = {}

    class RecordingPickler(pickle.Pickler):
        def reducer_override(self, value):
            paths = [f"{base.__module__}.{base.__name__}".removeprefix("unalike.") for base in type(value).__mro__]
            for path in migrations.RENAMED_ATTRIBUTES.keys() & paths:
                names_by_path.setdefault(path, set()).update(value.__getstate__())
            return NotImplemented

    RecordingPickler(io.BytesIO()).dump(root)
    return names_by_path


def test_every_moved_global_resolves():
    for module_name, paths in migrations.MOVED_GLOBALS.items():
        for name, path in paths.items():
            actual, expected = getattr(import_module(module_name), name), migrations.import_global(path)
            assert actual is expected or actual.__bases__ == (expected,)
            assert f"{expected.__module__}.{expected.__name__}" == f"unalike.{path}"


def test_every_renamed_method_resolves_and_has_no_alias():
    assert migrations.RENAMED_METHODS.keys() <= migrations.RENAMED_ATTRIBUTES.keys()
    for path, new_names in migrations.RENAMED_METHODS.items():
        current_class = migrations.import_global(path)
        for old_name, new_name in new_names.items():
            assert callable(getattr(current_class, new_name))
            assert not hasattr(current_class, old_name)


def test_migrated_objects_have_the_attributes_of_new_objects():
    unalike.attach(model := scenarios.create_pooling_model(), penalty="ldm-critics")
    with unalike.capture(model):
        expected = collect_attribute_names(model)
    paths = [*ATTACHED_MODEL_PATHS, RELEASE_DIRECTORY / "bag_of_features.pt"]
    assert collect_attribute_names([torch.load(path, weights_only=False) for path in paths]) == expected
    assert expected.keys() == migrations.RENAMED_ATTRIBUTES.keys()
    for path, new_names in migrations.RENAMED_ATTRIBUTES.items():
        assert expected[path].issuperset(new_names.values())
        assert expected[path].isdisjoint(new_names)


def test_name_that_no_pickle_contains_does_not_resolve():
    with pytest.raises(AttributeError, match="exists only to load pickles"):
        _ = import_module("unalike.hooks.taps").Listener
    with pytest.raises(ModuleNotFoundError):
        import_module("unalike.hooks.gate")


def test_importing_a_removed_module_does_not_import_torch():
    script = "import sys, unalike.hooks.attachment; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_pickled_references_to_public_globals_resolve():
    actual = pickle.loads((FIXTURE_DIRECTORY / "public_globals.pkl").read_bytes())
    assert actual.items() <= scenarios.get_public_globals().items()


@pytest.mark.parametrize("path", ATTACHED_MODEL_PATHS, ids=lambda path: path.stem)
def test_pickling_a_migrated_model_writes_only_current_names(path):
    model = torch.load(path, weights_only=False)
    strings = {argument for _, argument, _ in pickletools.genops(pickle.dumps(model)) if isinstance(argument, str)}
    old_method_names = {name for new_names in migrations.RENAMED_METHODS.values() for name in new_names}
    assert "unalike.regularization.attachment" in strings
    assert strings.isdisjoint([*migrations.MOVED_GLOBALS, migrations.__name__, *old_method_names])
    assert type(unalike.attachments(copy.deepcopy(model))[0]) is unalike.Attachment


@pytest.mark.parametrize("name", ["functional_dropout", "time_first", "after_callback", "within_capture"])
@pytest.mark.parametrize("is_pickled_again", [False, True])
def test_attached_model_computes_the_same_gradients(name, is_pickled_again):
    model = load_pickle(f"attached_{name}.pt")
    if is_pickled_again:
        model = pickle.loads(pickle.dumps(model))
    (attachment,) = unalike.attachments(model)
    assert_matches_release(scenarios.compute_gradients(model, attachment, 5), f"attached_{name}")


def test_migrated_model_compiles_to_a_full_graph():
    model = load_pickle("attached_functional_dropout.pt")
    torch.compiler.reset()
    compiled_model = torch.compile(model, backend="eager", fullgraph=True)
    gradients = scenarios.compute_gradients(compiled_model, unalike.attachments(model)[0], 5)
    assert_matches_release(gradients, "attached_functional_dropout")


def test_attachment_pickled_while_paused_is_active_after_loading():
    attachment, model = load_pickle("paused_attachment_and_model.pt")
    assert unalike.attachments(model)[0] is attachment
    assert_matches_release(scenarios.compute_gradients(model, attachment, 5), "paused_attachment_and_model")
    assert attachment.stats["pushes"] == 1


def test_migrated_attachment_warns_about_inactivity():
    model = torch.load(RELEASE_DIRECTORY / "attached_untrained.pt", weights_only=False).eval()
    model(scenarios.create_batch()[0]).sum().backward()
    with pytest.warns(UserWarning, match="eval mode"):
        torch.optim.SGD(model.parameters()).step()


def test_estimator_fitted_on_sparse_inputs_predicts_and_refits_identically():
    classifier = pickle.loads((FIXTURE_DIRECTORY / "sparse_classifier.pkl").read_bytes())
    inputs, labels = scenarios.create_sparse_inputs(), scenarios.create_batch(0, 64)[1].numpy()
    assert_matches_release(classifier.predict_proba(inputs), "sparse_classifier")
    assert_matches_release(classifier.fit(inputs, labels).predict_proba(inputs), "sparse_classifier")


def test_uninitialized_bag_of_features_initializes_on_its_first_batch():
    inputs = scenarios.create_batch(0, 256)[0][:32]
    assert_matches_release(load_pickle("uninitialized_pooling.pt")(inputs), "uninitialized_pooling")


def test_shrunk_model_with_bag_of_features_returns_the_same_outputs():
    network = unalike.load(FIXTURE_DIRECTORY / "shrunk_pooling", scenarios.create_pooling_model()).network
    assert_matches_release(network(scenarios.create_batch(0, 256)[0][:32]), "shrunk_pooling")


def test_pickled_systems_compute_the_same_loss():
    objects = load_pickle("systems.pt")
    assert len(objects["systems"]) == sum(name.startswith("system_") for name in EXPECTED_OUTPUTS)
    for name, system in objects["systems"].items():
        assert_matches_release(scenarios.compute_system_loss(system), f"system_{name}")
    assert vars(objects["schedule"]) == vars(systems.Schedule(1, 16))
    assert vars(objects["history"]).keys() == vars(type(objects["history"])()).keys()
