"""The baselines of the compression benchmark: Torch-Pruning, and removing the last blocks."""

from copy import deepcopy
from itertools import product
from math import ceil

import torch
import torch_pruning as tp
from sklearn.linear_model import RidgeCV
from tasks import collect_head_inputs, compute_logits
from torch import nn

from unalike.batching.iteration import iter_batches
from unalike.compression.profiling import count_flops

IMPORTANCES = {
    "magnitude": lambda: tp.importance.GroupMagnitudeImportance(p=2),
    "Taylor": tp.importance.GroupTaylorImportance,
    "LAMP": lambda: tp.importance.LAMPImportance(p=2),
}
#: The maximum numbers of calibration batches for computing gradients and for selecting a setting.
GRADIENT_BATCH_COUNT, VALIDATION_BATCH_COUNT = 6, 2


def count_sample_flops(model, task):
    return count_flops(
        model,
        next(iter_batches([task.calibration_batches[len(task.calibration_batches) // 2]], model, 1)).select_samples(
            [0]
        ),
    )


def sample_evenly(items, count):
    return items[:: ceil(len(items) / count)]


def convert_conv1d_to_linear(model):
    """Return a copy with nn.Linear in place of GPT-2's Conv1D layers, which Torch-Pruning cannot prune."""
    model = deepcopy(model)
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "Conv1D":
            layer = nn.Linear(module.nx, module.nf)
            layer.weight.data, layer.bias.data = module.weight.data.T.contiguous(), module.bias.data
            model.set_submodule(name, layer)
    return model


def add_gradients(model, task):
    """Accumulate the gradients of the cross-entropy with the next token, or else with the predicted class."""
    for batch in sample_evenly(task.calibration_batches, GRADIENT_BATCH_COUNT):
        if task.head == "lm_head":
            model(**batch, labels=batch["input_ids"]).loss.backward()
        else:
            scores = compute_logits(model, batch)
            nn.functional.cross_entropy(scores, scores.argmax(1)).backward()


def prune_model(model, task, setting, ratio):
    """Prune heads and hidden units in a transformer, and channels in a ResNet, optionally including residual ones."""
    importance, is_global, keeps_residual_width = setting
    student = deepcopy(model)
    for weight, source in zip(student.parameters(), model.parameters(), strict=True):
        weight.grad = source.grad
    ignored_layers, head_counts = [student.get_submodule(task.head)], {}
    if task.blocks:
        for name, module in student.named_modules():
            leaf_name = name.rpartition(".")[2]
            if leaf_name in ("q_lin", "k_lin", "v_lin", "q_proj", "k_proj", "v_proj"):
                head_counts[module] = student.config.num_attention_heads
            elif leaf_name not in ("lin1", "fc1", "c_fc") and list(module.parameters(recurse=False)):
                ignored_layers.append(module)
    elif keeps_residual_width:
        ignored_layers += [
            module for name, module in student.named_modules() if name.endswith("conv3") or name == "conv1"
        ]
    example = next(iter_batches([task.calibration_batches[0]], student, 1)).select_samples([0])
    tp.pruner.BasePruner(
        student,
        example,
        IMPORTANCES[importance](),
        global_pruning=is_global,
        pruning_ratio=ratio,
        max_pruning_ratio=0.99,
        ignored_layers=ignored_layers,
        num_heads=head_counts,
        prune_head_dims=False,
        prune_num_heads=bool(head_counts),
        head_pruning_ratio=min(ratio, 0.9) if head_counts else 0,
        forward_fn=lambda model, batch: batch.run_model(model),
        output_transform=lambda output: getattr(output, "logits", output),
    ).step()
    student.zero_grad()
    return student


def prune_to_budget(model, task, setting):
    """Return the pruned model just above the FLOP budget, which favours the baseline, with its FLOP fraction."""
    original_flops, lower_bound, upper_bound = count_sample_flops(model, task), (0.0, 1.0), (1.0, 0.0)
    best_candidate = None
    for _ in range(6):
        ratio = lower_bound[0] + (upper_bound[0] - lower_bound[0]) * (lower_bound[1] - 1.015 * task.flops) / (
            lower_bound[1] - upper_bound[1]
        )
        candidate = prune_model(model, task, setting, ratio)
        flops_fraction = count_sample_flops(candidate, task) / original_flops
        if flops_fraction < task.flops:
            upper_bound = ratio, flops_fraction
            continue
        best_candidate, lower_bound = (candidate, flops_fraction), (ratio, flops_fraction)
        if flops_fraction < 1.04 * task.flops:
            break
    return best_candidate


@torch.no_grad()
def reestimate_batch_norms(model, calibration_batches):
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum, norm.training = None, True
    for batch in calibration_batches if norms else ():
        model(batch)
    return model.eval()


def evaluate_torch_pruning(task):
    """Score the best of three importances with uniform or global ratios, selected on calibration data."""
    model = convert_conv1d_to_linear(task.model)
    add_gradients(model, task)
    validation_batches = sample_evenly(
        task.calibration_batches[len(task.calibration_batches) // 4 :], VALIDATION_BATCH_COUNT
    )
    with torch.no_grad():
        expected = [compute_logits(model, batch).softmax(-1) for batch in validation_batches]
    changes_by_setting, best_candidate = {}, None
    for setting in product(IMPORTANCES, (False, True), (True,) if task.blocks else (True, False)):
        importance, is_global, keeps_residual_width = setting
        is_redundant = importance == "LAMP" and not is_global  # Within a layer it ranks as magnitude does.
        if is_redundant or (pruning_result := prune_to_budget(model, task, setting)) is None:
            continue
        candidate = reestimate_batch_norms(pruning_result[0], task.calibration_batches[:2])
        name = f"global {importance}" if is_global else importance
        name += "" if keeps_residual_width else " with the stream"
        with torch.no_grad():
            distances = [
                (compute_logits(candidate, batch).softmax(-1) - expected_probabilities).abs().sum(-1)
                for batch, expected_probabilities in zip(validation_batches, expected, strict=True)
            ]
        changes_by_setting[name] = float(torch.cat([distance.flatten() for distance in distances]).mean() / 2)
        if changes_by_setting[name] == min(changes_by_setting.values()):
            best_candidate = name, *pruning_result
    name, best_model, flops_fraction = best_candidate
    return {
        "score": task.score(reestimate_batch_norms(best_model, task.calibration_batches)),
        "flops": flops_fraction,
        "setting": name,
        "tried": changes_by_setting,
    }


def evaluate_depth_truncation(task):
    """Score the shortest prefix of blocks within the budget, with a ridge regression to the original head's inputs."""
    model = deepcopy(task.model)
    blocks, original_flops = model.get_submodule(task.blocks), count_sample_flops(task.model, task)
    while len(blocks) > 1:
        last_block = blocks.pop(-1)
        if count_sample_flops(model, task) / original_flops < 0.98 * task.flops:
            blocks.append(last_block)
            break
    flops_fraction, calibration_batches = (
        count_sample_flops(model, task) / original_flops,
        sample_evenly(task.calibration_batches, 16),
    )
    inputs, targets = (
        collect_head_inputs(network, task.head, calibration_batches).flatten(0, -2).numpy()
        for network in (model, task.model)
    )
    ridge = RidgeCV(alphas=[10.0**power for power in range(-2, 6)]).fit(inputs, targets)
    projection = nn.Linear(inputs.shape[1], targets.shape[1])
    projection.weight.data, projection.bias.data = (
        torch.tensor(ridge.coef_).float(),
        torch.tensor(ridge.intercept_).float(),
    )
    model.set_submodule(task.head, nn.Sequential(projection, model.get_submodule(task.head)))
    return {"score": task.score(model), "flops": flops_fraction, "setting": f"{len(blocks)} blocks"}
