"""Generate the standalone PyTorch code that reproduces a method's final runs."""

from typing import Any

from unalike.penalties import PENALTIES

_TRAINING_FUNCTION_TEMPLATE = '''import copy
import math

import numpy as np
import torch
{imports}

def train(model, x, y, validation_score, seed=1):
    """Train on the standardized rows x and targets y, and keep the epoch that maximizes validation_score(model)."""
{setup_code}    weights = [p for p in model.parameters() if p.ndim > 1]
    biases_and_norms = [p for p in model.parameters() if p.ndim <= 1]
    parameter_groups = [{{"params": weights}}, {{"params": biases_and_norms, "weight_decay": 0.0}}]
    optimizer = torch.optim.AdamW(parameter_groups, lr={learning_rate:g}, weight_decay={weight_decay:g})
    epoch_count, batch_count = {epochs}, max(1, round(len(x) / {batch_size}))
    step_count = epoch_count * batch_count

    def compute_warmup_cosine_factor(step):
        return min(1, 20 * (step + 1) / step_count) * (1 + math.cos(math.pi * step / step_count)) / 2

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_warmup_cosine_factor)
    rng, best_score, best_state = np.random.default_rng(seed), None, None
    for _ in range(epoch_count):
        model.train()
        for indices in np.array_split(rng.permutation(len(x)), batch_count):
{loss_code}            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
        with torch.no_grad():
            score = validation_score(model.eval())
        if best_state is None or score > best_score:
            best_score, best_state = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)'''


def _format_code_block(lines: list[str], indent_level: int) -> str:
    return "".join(f"{'    ' * indent_level}{line}\n" for line in lines)


def generate_training_code(settings: dict[str, Any], is_regression: bool) -> str:
    """Return the source of a `train` function that reproduces the runs with `settings`, as stored in results.json."""
    criterion = "MSELoss()" if is_regression else "CrossEntropyLoss()"
    if "label_smoothing" in settings:
        criterion = f"CrossEntropyLoss(label_smoothing={settings['label_smoothing']:g})"
    setup_lines = [f"criterion = torch.nn.{criterion}"]
    loss_lines = ["loss = criterion(model(x[indices]), y[indices])"]
    if "dropout" in settings:
        dropout = f"torch.nn.Dropout({settings['dropout']:g})"
        setup_lines.append(f"model.head = torch.nn.Sequential({dropout}, model.head)  # your model's last layer")
    if penalty := settings.get("penalty"):
        setup_lines.append(
            f'attachment = unalike.attach(model, penalty="{penalty}", strength={settings["strength"]:g})'
        )
        if PENALTIES[penalty]().needs_labels:
            loss_lines.insert(0, "attachment.feed(labels=y[indices])")
    if "norm_weight" in settings:
        loss_lines = [
            "with unalike.capture(model) as features:",
            f"    {loss_lines[0]}",
            "(h,) = features.values()",
            f"loss = loss + {settings['norm_weight']:g} * h.square().sum(1).mean()",
        ]
    if "input_lasso" in settings:
        loss_lines.append(f"loss = loss + {settings['input_lasso']:g} * weights[0].norm(dim=0).sum()  # input lasso")
    return _TRAINING_FUNCTION_TEMPLATE.format(
        imports="import unalike\n" if penalty or "norm_weight" in settings else "",
        setup_code=_format_code_block(setup_lines, 1),
        loss_code=_format_code_block(loss_lines, 3),
        **settings,
    )
