"""Tracking in Weights & Biases. `wandb` is imported only if a config names a project."""

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from adactflow.errors import UsageError

# How long a finished run waits for its uploads. In an outage, the client would wait indefinitely.
DEFAULT_FINISH_TIMEOUT_SECONDS = 600
RUN_ID_BYTES = 6


@dataclasses.dataclass
class WandbConfig:
    """Tracking in Weights & Biases.

    Args:
        project: The project to log to. Without one, nothing is sent anywhere.
        entity: The team, if not your default.
        name: The run's name.
        group: The group that the run belongs to.
        offline: Keep the run on disk, for `wandb sync`. WANDB_MODE=offline does the same.
    """

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    offline: bool = False

    @property
    def is_online(self) -> bool:
        import wandb

        return not self.offline and wandb.setup().settings.mode in ("online", "shared", "run")

    def check_api_key(self) -> None:
        """Raise if an online run has no key: the client would prompt, which hangs a batch job."""
        if self.project is None:
            return
        import wandb

        try:
            can_start = not self.is_online or wandb.login(prompt=False, verify=False)
        except (wandb.Error, ValueError) as error:
            raise UsageError(
                f"W&B's API key or settings are malformed ({error}); correct them, run "
                "`wandb login --relogin`, or set wandb.offline to true."
            ) from error
        if not can_start:
            raise UsageError(
                "No W&B API key was found; run `wandb login`, set WANDB_API_KEY, or set "
                "wandb.offline to true."
            )

    def create_logger(
        self, run_directory: Path, run_id: str, is_resumed: bool, config: dict[str, Any]
    ) -> WandbLogger:
        """Start or resume the W&B run, and return its logger."""
        import wandb

        self.check_api_key()
        group = self.group
        if not self.is_online:
            # Offline steps count from 0 after each resumption, so under one id `wandb sync` would
            # overwrite the history. Each resumption is therefore a separate run in one group.
            group = group or run_id
            run_id = secrets.token_hex(RUN_ID_BYTES) if is_resumed else create_run_id()
        try:
            timeout = wandb.setup().settings.finish_timeout or DEFAULT_FINISH_TIMEOUT_SECONDS
            logger = WandbLogger(
                self.name or run_directory.name,
                run_directory.resolve(),  # the client's service has another working directory
                id=run_id,
                project=self.project,
                entity=self.entity,
                group=group,
                config=config,
                # Lightning's `offline` sets a variable that the client may have read already.
                mode="offline" if self.offline else None,
                resume="allow" if self.is_online else None,
                allow_val_change=True,
                settings=wandb.Settings(finish_timeout=timeout),
            )
            _ = logger.experiment  # starts the run
        except (wandb.Error, ValueError) as error:
            raise UsageError(
                f"W&B could not start a run in wandb.project {self.project!r} ({error}); check the "
                "connection and the project, or set wandb.offline to true."
            ) from error
        return logger


def create_run_id() -> str:
    """Return the id that a sweep agent has assigned, or else a random one."""
    return os.environ.get("WANDB_RUN_ID") or secrets.token_hex(RUN_ID_BYTES)


@contextlib.contextmanager
def finish_run_on_exit(logger: WandbLogger | None) -> Iterator[None]:
    """Finish the run of `logger` on exit, and mark it as failed if the block raises."""
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        if logger is not None:
            logger.experiment.finish(exit_code)


def upload_results(
    logger: WandbLogger, config: WandbConfig, checkpoint_path: Path | None, figure_paths: list[Path]
) -> None:
    """Log the final figures and, if the run is online, upload the best checkpoint."""
    import wandb

    run = logger.experiment
    run.log({path.stem: wandb.Image(str(path)) for path in figure_paths})
    if checkpoint_path is not None and config.is_online:
        try:
            run.log_artifact(checkpoint_path, f"model-{run.id}", type="model", aliases=["best"])
        except wandb.Error as error:  # unlike `log`, `log_artifact` waits for the server
            wandb.termwarn(
                f"{checkpoint_path} was not uploaded ({error}); use `wandb artifact put` later."
            )
