"""Find image files and their targets, in one directory per class or in CSV manifests."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from adactflow.data.images.layout import DirectoryTree, find_split_directories
from adactflow.data.images.reading import has_image_content
from adactflow.data.listing import FileListing, is_looping_link, list_entries, list_files
from adactflow.data.metadata import Description
from adactflow.data.preparation import Rows
from adactflow.data.splitting import SPLIT_BY_NAME
from adactflow.data.tabular import inference, reading, schema, targets
from adactflow.data.tabular.sources import TableSource, open_table
from adactflow.data.targets import LabelIndex, TaskType, encode_labels, encode_targets
from adactflow.errors import UsageError, format_list
from adactflow.migrations.data import select_exact_split_names

IMAGE_EXTENSIONS = tuple(
    ".jpg .jpeg .jpe .jfif .jif .pjpeg .mpo .jp2 .j2k .jpx .png .apng .gif .bmp .dib .tga .pcx "  # noqa: SIM905
    ".qoi .psd .webp .tif .tiff .pbm .pgm .ppm .pnm .pfm .heic .heif .hif .avif".split()
)
# Camera raw files, vector graphics and scientific formats.
UNSUPPORTED_IMAGE_EXTENSIONS = tuple(
    ".arw .cr2 .cr3 .dng .nef .orf .pef .raf .raw .rw2 .srw .svg .eps .emf .wmf .xcf .jxl .jxr "  # noqa: SIM905
    ".exr .hdr .dcm .dicom .nii .nii.gz .fits .czi .nd2 .svs".split()
)


class ImageIndex(NamedTuple):
    splits: dict[str, Rows]  # whose inputs are file paths
    classes: list[Any] | None
    target_names: list[str]
    notes: list[str]  # on files that were skipped


class ImageListing(NamedTuple):
    paths: list[str]  # sorted
    notes: list[str]  # on files that were skipped


def build_image_index(
    path: Path,
    target: reading.ColumnSelector | None,
    task: TaskType | None,
    trained_on: Description | None,
    nested_classes: bool,
    is_older_run: bool,
) -> ImageIndex:
    """Index the images at `path`. A checkpoint's `trained_on` fixes the targets and classes."""
    if not path.is_dir():
        return _index_manifests({"train": path}, target, task, trained_on)
    path = path.absolute()
    entries = list(map(Path, list_entries(path)))
    manifests = {
        SPLIT_BY_NAME[entry.stem.lower()]: entry
        for entry in entries
        if entry.suffix.lower() == ".csv" and entry.stem.lower() in SPLIT_BY_NAME
    }
    if "train" in manifests:
        return _index_manifests(manifests, target, task, trained_on)

    classes = trained_on.classes if trained_on else None
    # Each is listed by itself, since the splits may consist of links into another subdirectory.
    listings = {e.name: list_files(e) for e in entries if e.is_dir() and not is_looping_link(e)}
    subtrees = {name: _build_tree(path / name, listing) for name, listing in listings.items()}
    tree = {name: subtree for name, subtree in subtrees.items() if subtree is not None}
    if nested_classes or (classes and -1 not in map(LabelIndex(classes).find_index, tree)):
        return _index_class_directories({"train": path}, {"train": list_files(path)}, classes)
    splits_tree = select_exact_split_names(tree) if is_older_run else tree
    if len(splits_tree) == 1 and any(splits_tree.values()):  # as an extracted archive has
        inner_path = path / next(iter(splits_tree))
        index = build_image_index(inner_path, target, task, trained_on, False, is_older_run)
    elif directories := find_split_directories(path, splits_tree) if len(splits_tree) > 1 else None:
        names = {split: d.relative_to(path).parts[0] for split, d in directories.items()}
        split_listings = {split: listings[name] for split, name in names.items()}
        index = _index_class_directories(directories, split_listings, classes)
        index.notes.append(f"Splits: {', '.join(f'{s} in {d}' for s, d in directories.items())}.")
        if unused_names := [name for name in tree if name not in names.values()]:
            index.notes.append(f"Skipped, as not a labeled split: {format_list(unused_names)}.")
    else:
        return _index_class_directories({"train": path}, {"train": list_files(path)}, classes)
    index.notes.extend(_describe_unlabeled_images(list(filter(is_image_file, map(str, entries)))))
    return index


def is_image_file(path: str) -> bool:
    """Decide by the extension, or else by the content, since downloads often have no extension."""
    if path.lower().endswith(IMAGE_EXTENSIONS):
        return True
    return not path.lower().endswith(UNSUPPORTED_IMAGE_EXTENSIONS) and has_image_content(path)


def select_images(listing: FileListing) -> ImageListing:
    """Return the images among the listed files. Raise if one is in an unsupported format."""
    image_paths: list[str] = []
    other_paths: list[str] = []
    for path in listing.paths:
        (image_paths if is_image_file(path) else other_paths).append(path)
    unsupported = [p for p in other_paths if p.lower().endswith(UNSUPPORTED_IMAGE_EXTENSIONS)]
    # A raw file can be skipped if the camera wrote a JPEG with the same stem.
    stems = {Path(path).with_suffix("") for path in image_paths} if unsupported else set()
    if unreadable := [path for path in unsupported if Path(path).with_suffix("") not in stems]:
        raise UsageError(
            f"{len(unreadable):,} image(s) are in a format that cannot be read, such as "
            f"{unreadable[0]}. Convert them to PNG, JPEG or TIFF, or remove them."
        )
    notes = []
    if other_paths:
        count, example = len(other_paths), other_paths[0]
        notes.append(f"Skipped {count:,} file(s) that are not images, such as {example}.")
    return ImageListing(image_paths, notes + listing.notes)


def read_path_column(manifest: TableSource, directory: Path) -> tuple[int, list[str], NDArray[Any]]:
    """Return the path column's index, its cells, and those joined to `directory` unless empty."""
    for index, cells in enumerate(next(manifest.read_batches())):
        if not any(_is_image_path(str(cell).strip(), directory) for cell in cells[:20].to_pylist()):
            continue
        if manifest.header and _is_image_path(manifest.header[index], directory):
            raise UsageError(
                f"The header of {manifest.label} names the image {manifest.header[index]}. Start "
                "the file with the column names, and remove any empty rows."
            )
        all_columns = range(manifest.column_count)
        table = reading.read_table(manifest, all_columns, all_columns)
        values, codes = schema.decode_categories(manifest.label, table.arrays[index], [""])
        names = np.array(values, object)[codes].tolist()
        paths = [_resolve_path(name, directory) if name else "" for name in names]
        return index, names, np.array(paths, object)
    raise UsageError(f"No column of {manifest.label} holds paths of images, such as a.jpg.")


def select_image_paths(paths: NDArray[Any], rows: NDArray[np.int64], label: str) -> NDArray[Any]:
    """Return `paths[rows]`, none of which may be empty. `label` names the manifest in errors."""
    is_empty = paths[rows] == ""
    if is_empty.any():
        raise UsageError(f"Row {rows[is_empty][0] + 1} of {label} names no image.")
    return paths[rows]


def _build_tree(directory: Path, listing: FileListing) -> DirectoryTree | None:
    """Return the subdirectories of `directory` that have images, or None if it has no image."""
    parents: set[str] = set()
    for path in listing.paths:
        parent = path.rpartition(os.sep)[0]
        is_unsupported = path.lower().endswith(UNSUPPORTED_IMAGE_EXTENSIONS)
        if parent not in parents and (is_unsupported or is_image_file(path)):
            parents.add(parent)
    tree: DirectoryTree = {}
    for parent in sorted(parents):
        subtree = tree
        for name in Path(parent).relative_to(directory).parts:
            subtree = subtree.setdefault(name, {})
    return tree if parents else None


def _describe_unlabeled_images(paths: list[str]) -> list[str]:
    if not paths:
        return []
    return [f"Skipped {len(paths):,} image(s) outside the class directories, such as {paths[0]}."]


def _resolve_path(cell: str, directory: Path) -> str:
    return str(directory / cell.replace("\\", "/"))


def _is_image_path(cell: str, directory: Path) -> bool:
    if cell.lower().endswith(IMAGE_EXTENSIONS + UNSUPPORTED_IMAGE_EXTENSIONS):
        return True
    # A number without an extension is probably a label, even if a file has that name.
    return not cell.isdecimal() and is_image_file(_resolve_path(cell, directory))


def _index_class_directories(
    directories: dict[str, Path], listings: dict[str, FileListing], classes: list[Any] | None
) -> ImageIndex:
    """Label each listed image by the subdirectory of its split's directory that contains it."""
    splits: dict[str, Rows] = {}
    notes: list[str] = []
    for split, directory in directories.items():
        prefix = f"{directory}{os.sep}"
        class_paths, unlabeled_paths = [], []
        for path in listings[split].paths:
            if path.startswith(prefix) and os.sep in path[len(prefix) :]:
                class_paths.append(path)
            elif is_image_file(path):
                unlabeled_paths.append(path)
        paths, skip_notes = select_images(listings[split]._replace(paths=class_paths))
        if not paths:
            raise UsageError(
                f"{directory} has no subdirectories with images. Create one for each class, or "
                "pass a CSV file of paths and targets."
            )
        paths.sort(key=lambda path: path[len(prefix) :].partition(os.sep)[0])
        labels = [path[len(prefix) :].partition(os.sep)[0] for path in paths]
        splits[split] = Rows(np.array(paths, object), np.array(labels))
        notes += skip_notes + _describe_unlabeled_images(unlabeled_paths)
    if classes is None:
        train_labels = splits["train"].targets
        if len(set(train_labels)) < 2:
            raise UsageError(
                f"{directories['train']} has images only in {train_labels[0]}. Set data.path to "
                "the directory that has a subdirectory for each class."
            )
        _, classes = encode_targets([train_labels], "classification")
    assert classes is not None
    for split, (image_paths, class_names) in splits.items():
        splits[split] = Rows(image_paths, encode_labels(class_names, classes))
    return ImageIndex(splits, classes, [], notes)


def _index_manifests(
    manifests: dict[str, Path],
    target: reading.ColumnSelector | None,
    task: TaskType | None,
    trained_on: Description | None,
) -> ImageIndex:
    classes = None
    if trained_on is not None:
        target, task, classes = [*trained_on.target_names], trained_on.task, trained_on.classes
    split_names = sorted(manifests, key=lambda split: split != "train")
    tables, schemas, all_paths = [], [], []
    for split in split_names:
        manifest = open_table(manifests[split], reading.list_candidate_names(target))
        names = reading.get_column_names(manifest)
        path_index, _, paths = read_path_column(manifest, manifests[split].parent)
        table = reading.read_table(manifest, range(manifest.column_count))
        if target is None:
            filled = [i for i, cells in table.arrays.items() if cells.null_count < len(cells)]
            target = [names[index] for index in filled if index != path_index]
            if not target:
                raise UsageError(f"{manifest.label} has only paths. Add the columns to predict.")
        indices = reading.select_columns(target, names)
        target = [names[index] for index in indices]
        columns = [reading.RawColumn(table, names[index], index) for index in indices]
        schemas.append([inference.infer_schema(column, "target") for column in columns])
        tables.append(table)
        all_paths.append(paths)

    labeled_rows, values, classes = targets.read_targets(tables, schemas, task, classes)
    splits = {
        split: Rows(select_image_paths(all_paths[i], labeled_rows[i], tables[i].label), values[i])
        for i, split in enumerate(split_names)
    }
    notes = [note for table in tables for note in table.notes]
    image_count = sum((paths != "").sum() for paths in all_paths)
    if unlabeled_count := image_count - sum(map(len, labeled_rows)):
        notes.append(f"Skipped {unlabeled_count:,} image(s) with a missing target.")
    return ImageIndex(splits, classes, [column.name for column in schemas[0]], notes)
