"""The arguments with which `inspect` and `shrink` identify a model and its data."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

MODEL_HELP = "A saved or shrunk model directory, a timm or Hugging Face name or directory, or a module:factory."
DATA_HELP = "An image directory, a text file, a table, an .npz or .npy file, or a dataset name such as digits."

ModelArgument = Annotated[str, Argument(help=MODEL_HELP)]
DataArgument = Annotated[str, Argument(help=DATA_HELP)]
WeightsOption = Annotated[
    Path | None, Option("--weights", help="The checkpoint for a module:factory, as .safetensors or a state dict.")
]
TextColumnOption = Annotated[
    list[str] | None,
    Option("--text-column", help="The text column, if the table has several. Repeat it for text pairs."),
]
PreprocessingOption = Annotated[
    str | None,
    Option("--preprocessing", help="imagenet, if a module:factory model expects torchvision's ImageNet preprocessing."),
]
TargetOption = Annotated[
    str | None,
    Option(
        "--target",
        help="The column or .npy file of class labels, or an encoder-decoder's column of target texts. "
        "Default: the class labels in label, target, class or y.",
    ),
]
SamplesOption = Annotated[
    int | None,
    Option(
        "--samples",
        help="The maximum number of samples. Default: 1,000 images, 2,000 texts, 128 token windows or 10,000 rows.",
    ),
]
