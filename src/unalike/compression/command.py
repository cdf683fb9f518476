"""The body of `unalike shrink`, which compresses a loaded model and saves it with its preprocessing."""

from dataclasses import replace
from typing import Any

from unalike.compression.api import shrink
from unalike.compression.calibration import MIN_SAMPLE_COUNT
from unalike.compression.report import Shrunk
from unalike.jobs.output_directories import OutputDirectory
from unalike.loading.api import ModelWithData
from unalike.loading.models import download_auxiliary_files


def shrink_and_save(source: ModelWithData, output_directory: OutputDirectory, **options: Any) -> Shrunk:
    """Call `shrink` on `source` with the keyword arguments `options`, and write the result to `output_directory`.

    A predictor that `compare` saved is saved as a predictor again, so that `predict` and `embed` accept it.
    """
    source.check_sample_count(MIN_SAMPLE_COUNT)
    if source.predictor is not None and options["kind"] is None:
        options["kind"] = "scores" if source.predictor.classes else "values"
    batches = source.batches if source.labels_index_outputs else source.unlabeled_batches
    result = shrink(
        source.model,
        batches,
        tokenizer=source.processor if hasattr(source.processor, "decode") else None,
        class_names=None if source.predictor is None else source.predictor.classes,
        **options,
    )
    result.notes += source.notes
    context = result.save_context
    source_directory = download_auxiliary_files(source.name) or context.source_directory
    result.save_context = replace(
        context, source_directory=source_directory, processor=source.processor, predictor=source.predictor
    )
    result.publish(output_directory, warn=False)
    return result
