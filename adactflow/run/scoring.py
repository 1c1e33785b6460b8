"""Score a checkpoint."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from torch import nn

from adactflow import progress
from adactflow.errors import Interrupted, UsageError, check_choice
from adactflow.run import outputs
from adactflow.run.cluster.stopping import StopOnSigterm, handle_sigterm
from adactflow.run.config.resolution import resolve_config
from adactflow.run.config.schema import RunConfig, UserModelConfig
from adactflow.run.config.sources import ConfigArgument, collect_sources
from adactflow.run.isolation import isolate_process_state
from adactflow.run.preparation import ScoredSplit, prepare_run
from adactflow.run.trainer import build_trainer, kill_ranks_on_interrupt
from adactflow.run.user_module.fitting import score_user_module


def evaluate(
    ckpt_path: str | os.PathLike[str] | None,
    config: ConfigArgument = None,
    *,
    data: Mapping[str, Any] | LightningDataModule | None = None,
    network: nn.Module | None = None,
    split: ScoredSplit = "test",
    verbose: bool = True,
) -> dict[str, float]:
    """Score a checkpoint, as `adactflow test` and `adactflow validate` do.

    Rows of the run's own data keep their split, in any order. Of other data, every row is scored,
    except copies of training images.

    Args:
        ckpt_path: A checkpoint that `fit` wrote. Its settings are the defaults.
        config: Further settings, as `fit` takes them.
        data: Settings such as `path`, or a data module.
        network: The network or the LightningModule that `fit` was given, if it was given one.
        split: "test" or "val".
        verbose: Print the task and the scores.

    Returns:
        The scores by name, such as "test_accuracy".

    Example:
        >>> scores = adactflow.evaluate(run.checkpoint, data={"path": table})
    """
    check_choice("split", split, ("val", "test"))
    model = None if network is None else {"backbone": network}
    with isolate_process_state(), progress.use_progress_prefix("" if verbose else None):
        sources = collect_sources(config, ckpt_path=ckpt_path, data=data, model=model)
        run_config = resolve_config(sources, for_scoring=True)
        trainer_config = replace(run_config.trainer, logger=None, callbacks=None)
        run_config = replace(run_config, trainer=trainer_config)
        setup_trainer = build_trainer(trainer_config)
        is_verbose = verbose and setup_trainer.is_global_zero
        log = progress.print_message if is_verbose else lambda message: None
        is_user_run = isinstance(run_config.model, UserModelConfig)
        try:
            with kill_ranks_on_interrupt(setup_trainer):
                score = score_user_module if is_user_run else _score_task
                return score(run_config, setup_trainer, split, log)
        except SystemExit as stop:  # Lightning raises this on Ctrl-C and on SIGTERM
            raise Interrupted("Stopped.") from stop


def _score_task(
    config: RunConfig, setup_trainer: Trainer, split: ScoredSplit, log: Callable[[str], None]
) -> dict[str, float]:
    prepared = prepare_run(config, setup_trainer, split)
    if split not in prepared.data.split_sizes:
        raise UsageError(f"The data has no {split} rows; add some, or score other data.")
    sigterm_callback = StopOnSigterm()
    trainer = prepared.build_trainer(callbacks=[sigterm_callback])
    log(outputs.format_introduction(config, prepared.data, prepared.task))
    with handle_sigterm(sigterm_callback):
        run_loop = trainer.test if split == "test" else trainer.validate
        run_loop(prepared.task, prepared.data, verbose=False)
    log(f"\nThe checkpoint scores:\n{outputs.format_scores(prepared.task)}")
    return outputs.collect_metrics(prepared.task)
