"""Generate docs/results/papers.md from docs/results/papers/*.json: python -m benchmarks.claims_page [DIRECTORY ...]

Each DIRECTORY is an output directory of `unalike reproduce`. Its results replace the stored results of that experiment
and scale.
"""

import json
import sys
import textwrap
from pathlib import Path

from PIL import Image

from benchmarks.pages import DOCS_DIRECTORY, format_markdown_table
from unalike.reproductions.catalog import EXPERIMENTS
from unalike.reproductions.methods import BASELINE_METHOD
from unalike.reproductions.report import build_tables, describe_setup, format_summary

PAGE_PATH = DOCS_DIRECTORY / "results/papers.md"
RESULTS_DIRECTORY = PAGE_PATH.with_suffix("")
INTRODUCTION = """# Reproductions of the papers' claims

A claim is evaluated only where the measured baseline is about as good as the paper's. The
[reproduce guide](../guides/reproduce.md) defines the verdicts, and [methodology](../methodology.md) discloses which
baselines were configured with test scores in view. Each row below shows one baseline of an experiment, and the
experiment's section has all of them."""
PROVENANCE = """`python -m benchmarks.claims_page` generates this page from the files in [papers](papers), which
`unalike reproduce NAME --scale SCALE` produced on 2 cores of an AMD EPYC. Table and figure numbers refer to the thesis
unless another paper is named. "A to B" is the baseline's value followed by the method's. The method `plain` is training
without a penalty. A row of data is one example: an image, or a line of a table."""
#: The conclusion from each stored result. Update it whenever the result is replaced.
FINDINGS = {
    "bound-mnist": "The bound correlates with the gap, but so does 1 / sqrt(N) alone.",
    "autoencoder-tables": (
        "The penalty as printed collapses the code. Interpreted as a sum of correlations, it yields the published gain "
        "in 3-NN accuracy at the two smaller alphas."
    ),
    "diversity-depth": "The paper's diversity increases with depth, while the effective rank falls eightfold.",
    "bag-of-features": (
        "Bag-of-Features pooling beats max and average pooling, and has a higher error as printed. The codebook "
        "penalty shows no gain."
    ),
    "autoencoder-compression": (
        "The penalty as printed collapses the code, and both correlation variants increase the error."
    ),
    "autoencoder-denoising": (
        "No variant helps. The penalty as printed increases the error, and squared correlation collapses."
    ),
    "wld-cifar": "With a small CNN instead of the ResNet, neither variant of logdet lowers the error, nor does DeCov.",
    "wld-label-noise": (
        "With a small CNN, neither variant of logdet yields the published 5 points. Label smoothing gains 0.9, and "
        "logdet through `attach` loses 1.3."
    ),
    "class-bounds": (
        "The delta-L bound is tighter than f-CMI and correlates with the gaps. Its null correlates almost as well."
    ),
    "ldm-representation": (
        "The critics as printed stop learning, yet gain 1.8 points under label noise. Critics with a linear output "
        "collapse the code or, with a summed error, have no detectable effect."
    ),
    "overhead": (
        "The overhead is under 0.6% on a ResNet-50 and the generator, but 1% on the denoiser and 13% on the 1-D "
        "regressor."
    ),
    "ebm-regression": "The penalty shows no gain on set B. On set A the baseline is too weak to test the claim.",
}


def import_results(output_directory):
    """Copy the results in `output_directory` to `RESULTS_DIRECTORY`, with the figures of the largest stored scale."""
    results = json.loads((output_directory / "results.json").read_text(encoding="utf-8"))
    name, scale = results["experiment"], results["scale"]
    del results["claims"]  # The claims are recomputed from the scores.
    (RESULTS_DIRECTORY / f"{name}.{scale}.json").write_text(json.dumps(results) + "\n")
    if scale == "paper" or not (RESULTS_DIRECTORY / f"{name}.paper.json").exists():
        for path in output_directory.glob("*.png"):
            Image.open(path).convert("RGB").quantize(64).save(RESULTS_DIRECTORY / f"{name}.{path.name}", optimize=True)


def load_results(name):
    """Return the stored results of the experiment `name` at its largest scale, or None if it has none."""
    paths = (RESULTS_DIRECTORY / f"{name}.{scale}.json" for scale in ("paper", "cpu"))
    return next((json.loads(path.read_text()) for path in paths if path.exists()), None)


def format_overview_row(experiment, results):
    scores = results["scores"] if results else {}
    baseline = ([baseline for baseline in experiment.baselines if baseline.setting in scores] or experiment.baselines)[
        0
    ]
    label = ", ".join(name for name in (baseline.setting, baseline.method, baseline.metric) if name != BASELINE_METHOD)
    published_score = f"{baseline.reference_score:.4g}" if baseline.is_published else "none"
    if results is None:
        finding = "Not run." if experiment.cpu_design else f"Not run. It requires {experiment.requirements}."
        return [experiment.name, label, published_score, "", finding]
    finding = f"{FINDINGS[experiment.name]} {format_summary(experiment, results)}"
    measured_score = f"{baseline.compute_mean_score(scores[baseline.setting]):.4g}"
    return [f"[{experiment.name}](#{experiment.name})", label, published_score, measured_score, finding]


def format_section(experiment, results):
    """Return the Markdown blocks of one experiment's section."""
    setup_items = [
        textwrap.fill(line, 120, initial_indent="- ", subsequent_indent="  ")
        for line in describe_setup(experiment, results)
    ]
    figure_paths = sorted(RESULTS_DIRECTORY.glob(f"{experiment.name}.*.png"))
    return [
        f"## {experiment.name}",
        f"The claim: {experiment.title}. {experiment.sources}.",
        "\n".join(setup_items),
        *(f"![{path.stem}]({RESULTS_DIRECTORY.name}/{path.name})" for path in figure_paths),
        *(f"**{title}**\n\n{format_markdown_table(rows)}" for title, rows in build_tables(experiment, results).items()),
    ]


def render_page():
    """Return the Markdown page, in which the experiments that have results come first."""
    entries = [(experiment, load_results(name)) for name, experiment in EXPERIMENTS.items()]
    entries.sort(key=lambda entry: entry[1] is None)
    overview = [["Experiment", "Baseline", "Published", "Measured", "Finding"]]
    overview += [format_overview_row(experiment, results) for experiment, results in entries]
    blocks = [block for experiment, results in entries if results for block in format_section(experiment, results)]
    return "\n\n".join([INTRODUCTION, format_markdown_table(overview), PROVENANCE, *blocks]) + "\n"


if __name__ == "__main__":
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    for argument in sys.argv[1:]:
        import_results(Path(argument))
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
