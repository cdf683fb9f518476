"""The result of `export`, and its printed summary."""

from dataclasses import dataclass, field
from pathlib import Path


def _format_latency(median: float, quartiles: tuple[float, float]) -> str:
    return f"{1000 * median:.3g} ms ({1000 * quartiles[0]:.3g} to {1000 * quartiles[1]:.3g})"


@dataclass(frozen=True)
class ExportResult:
    """An exported file that has been run and verified against the model.

    Attributes:
        path: The path of the file.
        inputs: The input names, in order. A .pt2 file accepts them as keywords.
        outputs: The output names, in order.
        difference: The maximum absolute difference between the floating-point outputs of the file and of the model,
            on random inputs of `verified_shape_count` shapes.
        latency: The median time in seconds for `timed_inputs`: first of the model in PyTorch, then of the file.
        latency_quartiles: The first and third quartile of each of those times.
        timed_inputs: The names and shapes of the timed inputs.
        shapes: The shape of each input by name. A dynamic dimension is a name, and equal names need equal sizes.
        verified_shape_count: The number of input shapes at which the outputs were compared.
        notes: Messages about a converted dtype, and about sizes that the model accepts and the file does not.
    """

    path: Path
    inputs: list[str]
    outputs: list[str]
    difference: float
    latency: tuple[float, float]
    latency_quartiles: tuple[tuple[float, float], tuple[float, float]] = field(kw_only=True)
    timed_inputs: str = field(kw_only=True)
    shapes: dict[str, tuple[int | str, ...]] = field(kw_only=True)
    verified_shape_count: int = field(kw_only=True)
    notes: list[str] = field(kw_only=True)

    def __str__(self) -> str:
        is_onnx = self.path.suffix == ".onnx"
        runtime_name = "ONNX Runtime" if is_onnx else "torch.export"
        pytorch_latency, exported_latency = map(_format_latency, self.latency, self.latency_quartiles)
        shapes = ", ".join(f"{name} ({', '.join(map(str, shape))})" for name, shape in self.shapes.items())
        lines = [
            f"Wrote {self.path}, which accepts {', '.join(self.inputs)}{'' if is_onnx else ' by keyword'} and returns "
            f"{', '.join(self.outputs)}.",
            f"Input shapes: {shapes}.",
            f"On random inputs of {self.verified_shape_count} shape{'s' * (self.verified_shape_count > 1)}, its "
            f"outputs are within {self.difference:.1e} of the model's.",
            f"Median latency and quartiles for {self.timed_inputs}: {exported_latency} in {runtime_name} versus "
            f"{pytorch_latency} in PyTorch.",
        ]
        (_, pytorch_upper_quartile), (exported_lower_quartile, _) = self.latency_quartiles
        if is_onnx and exported_lower_quartile > pytorch_upper_quartile and self.latency[1] >= 1.1 * self.latency[0]:
            lines.append(
                f"ONNX Runtime is slower than PyTorch on this CPU, and takes {self.latency[1] / self.latency[0]:.1f} "
                "times as long. If speed is the goal, time the file on the target machine, or keep the PyTorch model."
            )
        return "\n".join([*lines, *self.notes])
