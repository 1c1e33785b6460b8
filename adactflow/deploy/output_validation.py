"""Reject an `--output` path that would overwrite a checkpoint, a run's file or a dataset."""

from pathlib import Path

from adactflow.checkpoints import Checkpoint
from adactflow.data.images import discovery
from adactflow.data.metadata import Description
from adactflow.data.splitting import SPLIT_BY_NAME
from adactflow.data.tabular.reading import find_column, get_column_names
from adactflow.data.tabular.schema import ColumnSchema
from adactflow.data.tabular.sources import open_table
from adactflow.errors import UsageError

RUN_FILES = (
    "config.yaml",
    "metrics.csv",
    "checkpoints/best.ckpt",
    "checkpoints/last.ckpt",
    "checkpoints/adapter.ckpt",
)


def check_output_path(
    output: str, ckpt_path: str, checkpoint: Checkpoint, data_path: str | None
) -> None:
    """Raise if `output` is a protected file. `data_path` is the data to predict for, if any."""
    output_path = Path(output).expanduser().resolve()
    if not output_path.is_file():
        return
    run_directory = Path(ckpt_path).expanduser().resolve().parent.parent
    metadata = checkpoint.metadata
    # The configured path matters beside the absolute one, because a project can be moved.
    configured_path = metadata.data.args.get("path") if metadata.data else None
    protected_paths: dict[str, list[str | Path | None]] = {
        "the checkpoint or its run": [ckpt_path, *(run_directory / name for name in RUN_FILES)],
        "the data to predict for": [data_path],
        "the training data": [metadata.data_path, configured_path],
    }
    for role, paths in protected_paths.items():
        expanded_paths = (Path(path).expanduser() for path in paths if path)
        if any(_is_part_of_data(output_path, p, metadata.description) for p in expanded_paths):
            raise UsageError(f"--output {output} would overwrite {role}; choose another path.")
    # The training table can have been moved, or have been read into a data frame.
    has_training_name = output_path.name == Path(configured_path or "").name
    if has_training_name or _has_model_columns(output_path, metadata.description):
        raise UsageError(f"--output {output} would overwrite a data table; choose another path.")


def _is_part_of_data(file: Path, data_path: Path, description: Description) -> bool:
    """Return whether `file` is `data_path`, or a text, image or split's table in that directory."""
    if not data_path.is_dir():
        return data_path.exists() and data_path.samefile(file)
    directory = data_path.resolve()
    is_image = file.suffix.lower() in discovery.IMAGE_EXTENSIONS and file.parent != directory
    is_data = description.is_text or is_image or file.stem.lower() in SPLIT_BY_NAME
    return is_data and file.is_relative_to(directory)


def _has_model_columns(path: Path, description: Description) -> bool:
    schemas = map(ColumnSchema.from_stored, description.columns)
    expected = [s.name for s in schemas if s.column_type != "drop"] or description.target_names
    try:
        names = get_column_names(open_table(path, expected))
    except UsageError:  # the file is not a table
        return False
    return bool(expected) and all(find_column(name, names) is not None for name in expected)
