"""Tests that compare Lightning and the Transformers Trainer with a manual loop on the same micro-batches."""

import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parameters_to_vector

import unalike
from tests.references import compute_relative_error
from tests.regularization.helpers import (
    SmallClassifier,
    compute_gradients,
    compute_rank_and_correlation,
    copy_and_attach,
    create_batch,
)
from unalike.integrations import lightning as lightning_integration
from unalike.integrations import transformers as transformers_integration
from unalike.penalties import LDMCritics

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch.utils.data)")


def flatten_parameters(model):
    return parameters_to_vector(model.parameters()).detach()


def test_loss_scaler_skips_overflows_and_preserves_the_regularized_gradient(device):
    model = SmallClassifier().to(device)
    expected, baseline_gradients = compute_gradients(copy_and_attach(model)), compute_gradients(model)
    attachment = unalike.attach(model)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**24)
    initial_parameters = flatten_parameters(model)
    x, y = (tensor.to(device) for tensor in create_batch())
    while torch.equal(flatten_parameters(model), initial_parameters):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = nn.functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert attachment.stats["pushes"] > 1  # The scaler detected the overflows and skipped those steps.
    assert compute_relative_error(
        initial_parameters - flatten_parameters(model), expected
    ) < 0.1 * compute_relative_error(baseline_gradients, expected)


class LightningClassifier(lightning.LightningModule):
    def __init__(self, net, has_explicit_penalty=False):
        super().__init__()
        self.net, self.has_explicit_penalty = net, has_explicit_penalty

    def training_step(self, batch, _):
        with unalike.capture(self, "net.act") as features:
            loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        return loss + self.has_explicit_penalty * 0.1 * unalike.functional.decov(features["net.act"])

    def test_step(self, batch):
        self.log("loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def fit_with_lightning(module, tmp_path, batch_count=1, epoch_count=1, checkpoint_path=None, **settings):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epoch_count,
        accumulate_grad_batches=batch_count,
        callbacks=[lightning_integration.UnalikeCallback()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=tmp_path,
        **settings,
    )
    trainer.fit(
        module, torch.utils.data.DataLoader([create_batch()] * batch_count, batch_size=None), ckpt_path=checkpoint_path
    )
    return trainer


@pytest.mark.parametrize("accumulation_steps", [1, 4])
def test_lightning_update_matches_a_manual_loop(accumulation_steps, tmp_path):
    net = SmallClassifier()
    module = LightningClassifier(deepcopy(net))
    unalike.attach(module)
    trainer = fit_with_lightning(module, tmp_path, accumulation_steps)
    assert (
        compute_relative_error(
            flatten_parameters(net) - flatten_parameters(module), compute_gradients(copy_and_attach(net))
        )
        < 1e-5
    )
    assert trainer.callback_metrics["unalike/pushes"] == accumulation_steps


def test_lightning_computes_feature_metrics_on_logging_steps_only(tmp_path, monkeypatch):
    calls, collect_metrics = [], lightning_integration.collect_feature_metrics
    monkeypatch.setattr(
        lightning_integration, "collect_feature_metrics", lambda module: calls.append(1) or collect_metrics(module)
    )
    module = LightningClassifier(copy_and_attach(SmallClassifier()))
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.0)
    logged_metrics = fit_with_lightning(
        module, tmp_path, batch_count=2, epoch_count=7, log_every_n_steps=3
    ).callback_metrics
    assert len(calls) == 2
    assert logged_metrics["unalike/measured_rows"] == 256
    assert unalike.attachments(module)[0]._regularizers[0].feature_history is None
    logged_metrics = fit_with_lightning(module, tmp_path, batch_count=2, log_every_n_steps=1).callback_metrics
    for name, value in compute_rank_and_correlation(module.net.act(module.net.first(create_batch()[0]))).items():
        assert logged_metrics[f"unalike/{name}"] == pytest.approx(value, rel=1e-5)


def test_captured_penalty_is_invariant_to_lightning_gradient_accumulation(tmp_path):
    net = SmallClassifier()
    modules = [LightningClassifier(deepcopy(net), has_explicit_penalty) for has_explicit_penalty in (True, True, False)]
    for module, accumulation_steps in zip(modules, (1, 4, 1), strict=True):
        fit_with_lightning(module, tmp_path, accumulation_steps)
    assert (
        compute_relative_error(flatten_parameters(modules[0]), flatten_parameters(modules[1]))
        < 1e-6
        < compute_relative_error(flatten_parameters(modules[0]), flatten_parameters(modules[2]))
    )


def test_lightning_resumes_the_attachment(tmp_path):
    checkpointed_module, resumed_module = LightningClassifier(SmallClassifier()), LightningClassifier(SmallClassifier())
    unalike.attach(checkpointed_module)
    attachment = unalike.attach(resumed_module)
    fit_with_lightning(
        resumed_module,
        tmp_path,
        epoch_count=3,
        checkpoint_path=fit_with_lightning(
            checkpointed_module, tmp_path, epoch_count=2
        ).checkpoint_callback.best_model_path,
    )
    assert attachment.stats["pushes"] == 3


def test_lightning_tests_a_checkpoint_without_an_attachment(tmp_path):
    trained_module, (x, y) = LightningClassifier(copy_and_attach(SmallClassifier())), create_batch()
    trainer = fit_with_lightning(trained_module, tmp_path)
    path, loader = trainer.checkpoint_callback.best_model_path, torch.utils.data.DataLoader([(x, y)], batch_size=None)
    (test_metrics,) = trainer.test(LightningClassifier(SmallClassifier()), loader, ckpt_path=path, verbose=False)
    assert test_metrics["loss"] == pytest.approx(nn.functional.cross_entropy(trained_module.net(x), y).item())
    with pytest.raises(unalike.InputError, match="Call attach before resuming"):
        fit_with_lightning(LightningClassifier(SmallClassifier()), tmp_path, epoch_count=2, checkpoint_path=path)


def test_lightning_training_in_eval_mode_warns(tmp_path):
    with pytest.warns(UserWarning, match="unalike applies no penalty gradient .* eval mode"):
        fit_with_lightning(LightningClassifier(copy_and_attach(SmallClassifier()).eval()), tmp_path)


def create_gpt2():
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=16, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    )
    return transformers.GPT2LMHeadModel(config)


TOKENS = torch.arange(48).view(4, 12) * 7 % 11


def create_trainer(model, tmp_path, accumulation_steps=1, step_count=1, **settings):
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=accumulation_steps,
        max_steps=step_count,
        optim="sgd",
        learning_rate=1.0,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_steps=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    return transformers.Trainer(
        model,
        arguments,
        data_collator=lambda _: {"input_ids": TOKENS, "labels": TOKENS},
        train_dataset=[{}] * 8,
        callbacks=[transformers_integration.UnalikeCallback()],
    )


@pytest.mark.parametrize("accumulation_steps", [1, 4])
def test_transformers_trainer_update_matches_a_manual_loop(accumulation_steps, tmp_path):
    initial_model = create_gpt2()
    reference_model, model = copy_and_attach(initial_model), copy_and_attach(initial_model)
    reference_model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in reference_model.parameters()])
    trainer = create_trainer(model, tmp_path, accumulation_steps)
    trainer.train()
    parameter_update = flatten_parameters(initial_model) - flatten_parameters(model)
    # The Trainer may normalize by a different token count, which scales all gradients equally.
    assert compute_relative_error(parameter_update / parameter_update.norm(), expected / expected.norm()) < 1e-4
    assert trainer.state.log_history[0]["unalike/pushes"] == accumulation_steps


def test_transformers_trainer_logs_feature_metrics(tmp_path):
    initial_model = create_gpt2()
    trainer = create_trainer(copy_and_attach(initial_model), tmp_path)
    trainer.train()
    supervised_features = initial_model.transformer(TOKENS).last_hidden_state[:, :-1].flatten(0, 1)
    for name, value in compute_rank_and_correlation(supervised_features).items():
        assert trainer.state.log_history[0][f"unalike/{name}"] == pytest.approx(value, rel=1e-4)


@pytest.mark.parametrize("directory_name", ["same", "new", "another run's"])
def test_transformers_trainer_resumes_the_critics(directory_name, tmp_path):
    initial_model = create_gpt2()
    uninterrupted_model, resumed_model = (
        copy_and_attach(initial_model, penalty=LDMCritics(50, (8,))) for _ in range(2)
    )
    create_trainer(uninterrupted_model, tmp_path / "same", step_count=3).train()
    if directory_name == "another run's":
        create_trainer(
            copy_and_attach(create_gpt2(), penalty=LDMCritics(50, (8,), seed=1)),
            tmp_path / directory_name,
            step_count=2,
        ).train()
    path = tmp_path / "same/checkpoint-2"
    create_trainer(resumed_model, tmp_path / directory_name, step_count=3).train(
        str(path if directory_name == "same" else path.rename(tmp_path / "moved"))
    )
    assert torch.equal(flatten_parameters(uninterrupted_model), flatten_parameters(resumed_model))


def test_transformers_trainer_warns_if_a_checkpoint_has_no_attachment_state(tmp_path):
    create_trainer(create_gpt2(), tmp_path).train()
    with pytest.warns(UserWarning, match="keep their initial state"):
        create_trainer(copy_and_attach(create_gpt2()), tmp_path, step_count=2).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("loss_setting", ["label smoothing", "compute_loss_func"])
def test_labels_removed_by_the_trainer_are_passed_to_the_penalty(loss_setting, tmp_path):
    def compute_smoothed_loss(outputs, labels, num_items_in_batch=None):
        logits = outputs.logits[:, :-1].flatten(0, 1)
        return nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), label_smoothing=0.1)

    initial_model = create_gpt2()
    reference_model, model = (
        copy_and_attach(initial_model, penalty="ldm"),
        copy_and_attach(initial_model, penalty="ldm"),
    )
    compute_smoothed_loss(reference_model(input_ids=TOKENS, labels=TOKENS), TOKENS).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in reference_model.parameters()])
    trainer = create_trainer(model, tmp_path, 2, label_smoothing_factor=0.1 if loss_setting == "label smoothing" else 0)
    if loss_setting == "compute_loss_func":
        trainer.compute_loss_func = compute_smoothed_loss
    trainer.train()
    parameter_update = flatten_parameters(initial_model) - flatten_parameters(model)
    assert compute_relative_error(parameter_update / parameter_update.norm(), expected / expected.norm()) < 1e-4


def test_two_synchronized_ranks_match_a_single_process():
    script = Path(__file__).with_name("two_ranks.py")
    rendezvous_options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        *rendezvous_options,
        "-m",
        "tests.integrations.two_ranks",
    ]
    process = subprocess.run(command, cwd=script.parents[2], capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("matched") == 2
