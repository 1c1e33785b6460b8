"""Hash the data and source code of a user's LightningModule, so that stale runs are not reused."""

import hashlib
import os
import pickle
import sys
import types
from collections.abc import Collection, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import IterableDataset

from adactflow.data.user_loader import serialize_tensor
from adactflow.progress import ProgressLine
from adactflow.run.user_module.fitting import UserComponents

INSTALLATION_DIRECTORIES = {"site-packages", "dist-packages"}
# The script that calls `compare` changes whenever a variant is added.
UNHASHED_PACKAGES = {"adactflow", "__main__", "__mp_main__", *sys.stdlib_module_names}
SPLITS_BY_STAGE = {"fit": ("train", "val"), "test": ("test",)}

# Each imported file's module spec and hash. An edit takes effect only with a reload, which
# replaces the spec.
_imported_sources: dict[str, tuple[object, str]] = {}


class _BatchPickler(pickle.Pickler):
    """Pickles tensors by value. Their default pickles contain memory addresses."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        content = serialize_tensor(value.detach().cpu().to_dense())
        return tuple, ((str(value.dtype), tuple(value.shape), content),)


def hash_user_data(components: UserComponents, trainer: Trainer) -> str:
    """Hash one pass over every loader. Data that cannot be hashed gets a random digest."""
    digest = hashlib.sha256()
    file: Any = types.SimpleNamespace(write=digest.update)
    seed_everything(0, workers=True, verbose=False)
    try:
        with ProgressLine() as progress:
            for split, loader in _create_loaders(components, trainer):
                is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
                if is_stream or not isinstance(loader, Sized):  # it may be endless
                    return os.urandom(16).hex()
                for count, batch in enumerate(loader, 1):  # type: ignore[var-annotated, arg-type]
                    _BatchPickler(file).dump((split, batch))
                    progress.update(f"Hashing the {split} data", count / len(loader))
    except Exception:  # The user's hooks may need a running Trainer. A run reports any real fault.
        return os.urandom(16).hex()
    return digest.hexdigest()


def _create_loaders(components: UserComponents, trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """Call the data hooks in Lightning's order, and yield each loader with its split."""
    owners: list[Any] = [o for o in (components.data, components.module) if o is not None]
    owner_by_split = {
        split: owner
        for owner in reversed(owners)  # the data module's loader takes precedence
        for split in ("train", "val", "test")
        if is_overridden(f"{split}_dataloader", owner)
    }
    owners = [owner for owner in owners if owner in owner_by_split.values()]
    for owner in owners:
        owner.trainer = trainer
        owner.prepare_data()
    for stage, stage_splits in SPLITS_BY_STAGE.items():
        if splits := [split for split in stage_splits if split in owner_by_split]:
            for owner in owners:
                owner.setup(stage)
            for split in splits:
                loaders = getattr(owner_by_split[split], f"{split}_dataloader")()
                if not isinstance(loaders, CombinedLoader):
                    loaders = CombinedLoader(loaders)
                yield from ((split, loader) for loader in loaders.flattened)
            for owner in owners:
                owner.teardown(stage)


def hash_imported_sources(user_packages: Collection[str]) -> dict[str, str]:
    """Hash the imported files of `user_packages` and of all uninstalled packages, by path."""
    hashes = {}
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        spec = getattr(module, "__dict__", {}).get("__spec__")  # a lazy module is not loaded
        if package in UNHASHED_PACKAGES or spec is None or not spec.has_location:
            continue
        path = Path(spec.origin).absolute()
        if package in user_packages or INSTALLATION_DIRECTORIES.isdisjoint(path.parts):
            if _imported_sources.get(str(path), [None])[0] is not spec and path.is_file():
                _imported_sources[str(path)] = spec, hash_file(path)
            if str(path) in _imported_sources:
                hashes[str(path)] = _imported_sources[str(path)][1]
    return hashes


def are_sources_unchanged(hashes: Mapping[str, str]) -> bool:
    return all(Path(path).is_file() and hash_file(path) == hashes[path] for path in hashes)


def hash_file(path: str | Path) -> str:
    with Path(path).expanduser().open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
