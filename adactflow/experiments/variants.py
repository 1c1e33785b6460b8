"""Expand the options of `compare` into named variants, each with a `RunConfig`."""

import dataclasses
import itertools
import math
import random
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from adactflow.checkpoints.model_config import ModelConfig, build_sample_activation
from adactflow.checkpoints.monitoring import Mode
from adactflow.errors import UsageError, check_choice, check_count
from adactflow.plugins import registry
from adactflow.run.config.parser import parse_options
from adactflow.run.config.resolution import resolve_config
from adactflow.run.config.schema import RunConfig, UserModelConfig
from adactflow.run.config.sources import ConfigSource, collect_sources, split_command_line

# The `model` setting that each list option varies.
MODEL_SETTING_BY_AXIS = {
    "activations": "activation",
    "optimizers": "optimizer",
    "placements": "where",
}
UNCONVERTED = "unconverted"
UNCONVERTED_ALIASES = (UNCONVERTED, "null", "none")

AxisValues = str | int | list[str | int | None] | None  # a string is split at commas


@dataclasses.dataclass
class ComparisonOptions:
    """The options that `compare` has in addition to those of `fit`.

    Args:
        activations: The activations to compare, separated by commas.
        optimizers: The optimizers to compare.
        placements: The values of model.where to compare.
        hinges: The hinge counts to compare.
        variants: More variants by name, each as flags.
        baseline: The variant that the others are compared with.
        metric: The logged metric to compare, such as test_auc; by default one that suits the task.
        metric_mode: Whether the metric's min or max is better, if its name does not tell.
        learning_rates: The learning rates that every variant chooses from, separated by commas.
        folds: The number of folds of the training rows (5). With 1, the test split is used.
        seeds: The number of runs on each fold (1, or 3 for text and your own LightningModule).
        jobs: The number of parallel runs; by default one for each of trainer.devices, or each core.
        output: The output directory; by default one that is named after the settings.
    """

    activations: AxisValues = None
    optimizers: AxisValues = None
    placements: AxisValues = None
    hinges: AxisValues = None
    variants: dict[str, str | dict[str, Any]] | None = None
    baseline: str | None = None
    metric: str | None = None
    metric_mode: Mode | None = None
    learning_rates: float | str | list[float] | None = None
    folds: int | None = None
    seeds: int | None = None
    jobs: int | None = None
    output: str | None = None


def parse_comparison(sources: Sequence[ConfigSource]) -> tuple[ComparisonOptions, ConfigSource]:
    """Return the comparison's options, and the run settings that every variant overrides."""
    options, base_source = parse_options(sources, ComparisonOptions)
    for name in ("folds", "seeds", "jobs"):
        if (count := getattr(options, name)) is not None:
            check_count(name, count)
    if (ckpt_path := base_source.settings["ckpt_path"]) is not None:
        raise UsageError(
            f"ckpt_path is {ckpt_path!r}, but compare resumes from its output directory. To start "
            "every run from a checkpoint, set init_from."
        )
    if isinstance(base_source.settings["seed_everything"], bool):  # all variants share one seed
        base_source.settings["seed_everything"] = random.SystemRandom().randrange(2**31)
    return options, base_source


def parse_learning_rates(options: ComparisonOptions) -> list[float]:
    """Return the distinct `learning_rates` in ascending order, or none if the option is not set."""
    if (values := options.learning_rates) is None:
        return []
    error = UsageError(
        f"learning_rates must be two or more positive numbers, such as 0.001,0.003,0.01; got "
        f"{values!r}."
    )
    try:
        rates = sorted(set(map(float, _split_values(values))))
    except ValueError:
        raise error from None
    if len(rates) < 2 or not all(0 < rate < math.inf for rate in rates):
        raise error
    return rates


def resolve_variants(
    options: ComparisonOptions, base_source: ConfigSource, python_variants: Mapping[str, Any] | None
) -> dict[str, RunConfig[Any]]:
    """Return each variant's config. `python_variants` replaces `options.variants`."""
    activation = base_source.get_section("model")["activation"]
    overrides = {**_expand_grid(options, activation), **(python_variants or options.variants or {})}
    if not overrides:
        if activation is not None:
            overrides[activation] = ""
        overrides[UNCONVERTED] = {"model": {"activation": None, "penalties": {}}}
    return {
        str(name): resolve_config([base_source, *_parse_override(override)])
        for name, override in overrides.items()
    }


def select_baseline(configs: Mapping[str, RunConfig[Any]], baseline: str | None) -> str:
    """Return `baseline`, or else the first of the variants with the most standard activation."""
    if baseline is not None and (
        baseline in configs or baseline.lower() not in UNCONVERTED_ALIASES
    ):
        check_choice("baseline", baseline, configs)
        return baseline
    selected = min(configs, key=lambda name: _rank_as_baseline(configs[name].model))
    if baseline is not None and configs[selected].model.activation is not None:
        raise UsageError(
            f"baseline is {baseline!r}, but no variant is unconverted; add null to activations."
        )
    return selected


def _rank_as_baseline(model: ModelConfig | UserModelConfig) -> int:
    """Prefer the unconverted model, then ReLU, then any other activation without stored values."""
    if model.activation is None:
        return 0
    if model.activation == "relu":
        return 1
    is_fixed = not build_sample_activation(model.activation, model.activation_args).state_dict()
    return 2 if is_fixed else 3


def _parse_override(override: str | Mapping[str, Any]) -> list[ConfigSource]:
    if isinstance(override, str):
        return split_command_line(shlex.split(override))
    return collect_sources(override)


def _expand_grid(options: ComparisonOptions, base_activation: str | None) -> dict[str, Any]:
    """Return the flags of every combination of the list options, by variant name."""
    axes = {
        axis: _split_values(values)
        for axis in (*MODEL_SETTING_BY_AXIS, "hinges")
        if (values := getattr(options, axis)) is not None
    }
    if not axes:
        return {}
    grid = {}
    for combination in itertools.product(*axes.values()):
        value_by_axis = dict(zip(axes, combination, strict=True))
        hinges = value_by_axis.pop("hinges", None)
        labels = list(value_by_axis.values())
        if value_by_axis.get("activations", "").lower() in UNCONVERTED_ALIASES:
            value_by_axis["activations"] = "null"
        flags = [f"--model.{MODEL_SETTING_BY_AXIS[a]}={v}" for a, v in value_by_axis.items()]
        activation = value_by_axis.get("activations", base_activation or "null")
        if hinges is not None and (hinge_flag := _format_hinge_flag(activation, hinges)):
            labels.append(f"{hinges} hinges")
            flags.append(hinge_flag)
        grid[", ".join(labels) or activation] = shlex.join(flags)
    return grid


def _format_hinge_flag(activation: str, hinges: str) -> str | None:
    """Return None if `activation` has no hinges, so that it runs once for all hinge counts."""
    check_count("hinges", int(hinges) if hinges.isdecimal() else hinges)
    if activation == "null":
        return None
    parameters = registry.get_user_parameters(
        "activation", registry.load_plugin("activation", activation)
    )
    if "hinges" in parameters:
        return f"--model.activation_args.hinges={int(hinges)}"
    if "segments" in parameters:
        return f"--model.activation_args.segments={int(hinges) - 1}"
    return None


def _split_values(values: object) -> list[str]:
    items = values if isinstance(values, list) else str(values).split(",")
    names = (UNCONVERTED if item is None else str(item).strip() for item in items)
    return [name for name in names if name]
