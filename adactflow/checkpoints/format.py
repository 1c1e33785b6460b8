"""The checkpoint format: Lightning's, plus one entry of plain values that describes the model."""

import copy
import dataclasses
import hashlib
import io
import pickle
import typing
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from adactflow import files
from adactflow.activations.inspection import InputHistogram
from adactflow.activations.state import restore_initial_values
from adactflow.checkpoints.model_config import ModelConfig, is_placeholder
from adactflow.checkpoints.network import build_network
from adactflow.data.metadata import Description
from adactflow.errors import UsageError
from adactflow.migrations.checkpoints import LegacyOptions, upgrade_checkpoint
from adactflow.plugins import protocols

METADATA_KEY = "adactflow"
FORMAT_VERSION = 7
RUN_RECORD_NAME = "splits.pt"  # in the run directory, beside the directory of the checkpoints
# What `zipfile` and `torch.load` raise for a corrupt file, or one that `torch.save` did not write.
DECODE_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    zlib.error,
)


class _InvalidEntry(Exception):
    """An entry of a checkpoint has the wrong type or the wrong keys. The argument is its name."""


@dataclass(frozen=True)
class StoredData:
    """The `data` section, for a class of `adactflow.data`."""

    name: str
    args: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """Return the section without a local path."""
        args = {k: v for k, v in self.args.items() if k != "path" or is_placeholder(v)}
        return {"name": self.name, "args": args}


@dataclass(frozen=True)
class StoredRun:
    """A run's id, and its settings outside `model` and `data` that affect the result."""

    id: str
    seed: int
    trainer: dict[str, Any]


@dataclass(frozen=True)
class CheckpointMetadata:
    """The entry under `METADATA_KEY`.

    A checkpoint is meant to be shared, so `to_dict` omits `rows`, `data_path` and the `path` in
    `data`. `write_run_record` stores those in the run directory.
    """

    model: ModelConfig
    description: Description
    data: StoredData | None = None
    run: StoredRun | None = None
    rows: dict[str, Any] | None = None  # each row's hash and split
    data_path: str | None = None  # absolute, so that no command overwrites the training data
    selection_score: float | None = None  # the best checkpoint has the lowest
    input_histograms: dict[str, InputHistogram] = field(default_factory=dict)  # by module path
    initial_values: Mapping[str, Any] = field(default_factory=dict)  # of activations' parameters
    frozen_digest: str | None = None  # in an adapter, the hash of the weights that it omits
    architecture: dict[str, Any] | None = None  # a transformers config, so that no Hub is needed
    legacy: LegacyOptions = field(default_factory=LegacyOptions)

    @classmethod
    def from_dict(cls, entry: dict[str, Any]) -> Self:
        data, run = entry["data"], entry["run"]
        histograms = _require_dict("inputs", entry["inputs"])
        values = {
            "model": _parse_record(ModelConfig, entry["model"]),
            "description": _parse_record(Description, entry["description"]),
            "data": None if data is None else _parse_record(StoredData, data),
            "run": None if run is None else _parse_record(StoredRun, run),
            "rows": entry.get("rows"),
            "data_path": entry.get("data_path"),
            "selection_score": entry["selection"],
            "input_histograms": {
                k: _parse_record(InputHistogram, v) for k, v in histograms.items()
            },
            "initial_values": _require_dict("starts", entry.get("starts", {})),
            "frozen_digest": entry.get("frozen"),
            "architecture": entry.get("architecture"),
            "legacy": LegacyOptions.from_dict(entry),
        }
        return _parse_record(cls, values)

    def to_dict(self) -> dict[str, Any]:
        entry = {
            "format": FORMAT_VERSION,
            "model": self.model.to_dict(),
            "description": vars(self.description),
            "data": None if self.data is None else self.data.to_dict(),
            "run": None if self.run is None else dataclasses.asdict(self.run),
            "selection": self.selection_score,
            "inputs": {k: dataclasses.asdict(v) for k, v in self.input_histograms.items()},
            "starts": self.initial_values,
            **dataclasses.asdict(self.legacy),
        }
        if self.frozen_digest is not None:
            entry["frozen"] = self.frozen_digest
        if self.architecture is not None:
            entry["architecture"] = self.architecture
        return entry


@dataclass(frozen=True)
class Checkpoint:
    """The content of a checkpoint file, in the current format."""

    metadata: CheckpointMetadata
    state_dict: dict[str, Any]  # of the task, which contains the network
    trainer_state: dict[str, Any] = field(default_factory=dict)  # Lightning's other entries

    @classmethod
    def from_dict(cls, stored: object, source: object = "The checkpoint") -> Self:
        """Validate `stored` and upgrade it in place. Error messages call it `source`."""
        try:
            content = _require_dict("content", stored)
            state_dict = _require_dict("state_dict", content["state_dict"])
            if METADATA_KEY not in content and "pytorch-lightning_version" in content:
                raise UsageError(
                    f"{source} holds a LightningModule of your own. Give its config as well, or "
                    "load it with adactflow.load_from_checkpoint(cls, path)."
                )
            entry = _require_dict(METADATA_KEY, content[METADATA_KEY])
            _require_dict("description", entry["description"])
            if entry["format"] not in range(1, FORMAT_VERSION + 1):
                raise UsageError(
                    f"{source} has format {entry['format']}, but this release reads formats up to "
                    f"{FORMAT_VERSION}; upgrade adactflow."
                )
            upgrade_checkpoint(content, entry)
            metadata = CheckpointMetadata.from_dict(entry)
        except (KeyError, _InvalidEntry) as error:
            raise UsageError(
                f"{source} is damaged, or not from adactflow: {error.args[0]!r} is missing or "
                "invalid."
            ) from error
        other_keys = [key for key in content if key not in ("state_dict", METADATA_KEY)]
        return cls(metadata, state_dict, {key: content[key] for key in other_keys})

    def to_dict(self) -> dict[str, Any]:
        metadata = self.metadata.to_dict()
        return {**self.trainer_state, "state_dict": self.state_dict, METADATA_KEY: metadata}

    def replace_metadata(self, **changes: Any) -> Self:
        """Return a checkpoint with the same weights, and with `changes` applied to its metadata."""
        return dataclasses.replace(self, metadata=dataclasses.replace(self.metadata, **changes))

    def build_network(self, network: nn.Module | None = None) -> nn.Module:
        """Return the network for `load_weights`. Pass `network` if the run was given one."""
        metadata = self.metadata
        config = metadata.model
        if network is not None:
            config = dataclasses.replace(config, backbone=network)
        if metadata.frozen_digest is None:  # an adapter needs the pretrained weights
            backbone_args = protocols.disable_pretrained(config.backbone_args)
            config = dataclasses.replace(config, backbone_args=backbone_args)
        with torch.random.fork_rng([]):
            return build_network(
                config, metadata.description, metadata.legacy, metadata.architecture
            )

    def load_weights(self, task: nn.Module, network: nn.Module, strict: bool = True) -> None:
        """Load the weights into `task`, which contains the `network` from `build_network`."""
        state_dict = self.state_dict
        if self.metadata.frozen_digest is not None:
            state_dict = self._add_frozen_weights(task.state_dict())
        first_name = next((name for name, _ in task.named_parameters()), None)
        if first_name in state_dict and state_dict[first_name].dtype == torch.float64:
            task.double()
        try:
            task.load_state_dict(state_dict, strict)
        except RuntimeError as error:
            raise UsageError(
                f"The checkpoint's weights do not fit its {self.metadata.model.backbone_name} "
                f"backbone; use the network, plugins and versions that it was trained with. "
                f"{str(error)[:200]}"
            ) from error
        restore_initial_values(network, self.metadata.initial_values)

    def create_adapter(self, task: nn.Module) -> Self | None:
        """Return a copy without the frozen weights of `task`, if those are pretrained ones."""
        parameters = task.named_parameters(remove_duplicate=False)
        frozen_names = [name for name, parameter in parameters if not parameter.requires_grad]
        if not (frozen_names and self.metadata.model.backbone_args.get("pretrained")):
            return None
        state_dict = copy.copy(self.state_dict)  # unlike dict(), this keeps the layers' versions
        for name in frozen_names:
            del state_dict[name]
        adapter = self.replace_metadata(frozen_digest=_hash_tensors(self.state_dict, frozen_names))
        return dataclasses.replace(adapter, state_dict=state_dict, trainer_state={})

    def _add_frozen_weights(self, pretrained_state: dict[str, Any]) -> dict[str, Any]:
        frozen_names = pretrained_state.keys() - self.state_dict.keys()
        if _hash_tensors(pretrained_state, frozen_names) != self.metadata.frozen_digest:
            raise UsageError(
                "The pretrained weights are not those that this adapter was trained on; use the "
                "run's best.ckpt, which contains them."
            )
        pretrained_state.update(self.state_dict)
        return pretrained_state


def read_checkpoint(path: str | Path) -> Checkpoint:
    """Read a checkpoint of any released format, with its run's record if it is in that run."""
    checkpoint = Checkpoint.from_dict(load_plain_values(path), path)
    run, data = checkpoint.metadata.run, checkpoint.metadata.data
    record_path = Path(path).expanduser().resolve().parent.parent / RUN_RECORD_NAME
    if run is None or not record_path.is_file():
        return checkpoint
    record = load_plain_values(record_path)
    if record["run_id"] != run.id:
        return checkpoint
    return checkpoint.replace_metadata(
        rows=record["rows"],
        data_path=record["data_path"],
        data=data and StoredData(data.name, data.args | record["data_args"]),
    )


def write_checkpoint(checkpoint: Checkpoint | dict[str, Any], path: str | Path) -> None:
    """Replace `path` atomically with a `Checkpoint`, or with a dict that Lightning assembled."""
    content = checkpoint.to_dict() if isinstance(checkpoint, Checkpoint) else checkpoint
    _save_plain_values(content, path)


def write_run_record(metadata: CheckpointMetadata, run_directory: Path) -> None:
    """Store what the run's checkpoints omit: the data's location, and its rows' hashes."""
    assert metadata.run is not None
    record = {
        "run_id": metadata.run.id,
        "rows": metadata.rows,
        "data_path": metadata.data_path,
        "data_args": metadata.data.args if metadata.data else {},
    }
    _save_plain_values(record, run_directory / RUN_RECORD_NAME)


def load_plain_values(path: str | Path) -> Any:
    """Load a file that `torch.save` wrote, without executing code from it."""
    file_path = Path(path).expanduser()
    try:
        with zipfile.ZipFile(file_path) as archive:
            if archive.testzip() is not None:  # torch writes checksums, but does not verify them
                raise zipfile.BadZipFile
        return torch.load(file_path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UsageError(
            f"Cannot read {path} ({error.strerror}); give a file such as RUN/checkpoints/best.ckpt."
        ) from error
    except DECODE_ERRORS as error:
        raise UsageError(
            f"{path} is damaged, or not from adactflow; use a file that `fit` wrote."
        ) from error


def _save_plain_values(content: dict[str, Any], path: str | Path) -> None:
    # `torch.save` to a file would report a full disk as a RuntimeError, and not an OSError.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    files.write_file(path, buffer.getvalue())


def has_metadata(path: Any) -> bool:
    """Return whether `path` is a local file that adactflow wrote, and not a user's Trainer."""
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except DECODE_ERRORS:
        return False
    return isinstance(stored, dict) and METADATA_KEY in stored


def _require_dict(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _InvalidEntry(name)
    return value


def _parse_record[T](record_class: type[T], stored: object) -> T:
    """Construct a dataclass from a stored dict, after checking its keys and container types."""
    values = _require_dict(record_class.__name__, stored)
    record_fields = {f.name: f for f in dataclasses.fields(record_class)}  # type: ignore[arg-type]
    if unknown_keys := values.keys() - record_fields.keys():
        raise _InvalidEntry(unknown_keys.pop())
    for name, record_field in record_fields.items():
        container_type = typing.get_origin(record_field.type)
        if name not in values:
            if record_field.default is MISSING and record_field.default_factory is MISSING:
                raise _InvalidEntry(name)
        elif container_type in (dict, list) and not isinstance(values[name], container_type):
            raise _InvalidEntry(name)
    return record_class(**values)


def _hash_tensors(state_dict: Mapping[str, Tensor], names: Iterable[str]) -> str:
    """Hash the tensors as bfloat16, so that the run's precision does not affect the digest."""
    digest = hashlib.sha256()
    for name in sorted(names):
        values = state_dict[name].cpu().bfloat16().contiguous()
        digest.update(values.view(torch.int16).numpy().data)
    return digest.hexdigest()
