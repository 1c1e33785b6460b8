"""Decide whether the subdirectories of an image dataset are its classes or its splits."""

import collections
import re
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path

from adactflow.data.targets import normalize_column_name
from adactflow.errors import UsageError, format_list

# The words, without accents, that mark a directory as a split. "predict" has no labels.
SPLIT_WORDS = {
    "train": "train training entrainement apprentissage entrenamiento treino treinamento "
    "addestramento trening egitim latih обучение 训练 訓練 学習 학습 훈련",
    "val": "val valid validation validate dev eval evaluation validacion validacao validazione "
    "validierung walidacja validasi валидация 验证 驗證 検証 검증",
    "test": "test testing holdout prueba teste uji тест 测试 測試 テスト 테스트",
    "predict": "pred predict prediction inference unlabeled unlabelled",
}
# What may follow such a word without a separator, as in testset, Trainingsdaten and train2017.
SPLIT_SUFFIX_PATTERN = r"s?(sets?|data|dataset|daten|images|imgs|集|用|データ|셋)?\d*"

# The subdirectories that have images at any depth, by name.
type DirectoryTree = dict[str, DirectoryTree]


def find_split_directories(root: Path, tree: DirectoryTree) -> dict[str, Path] | None:
    """Return the directory of each split's classes, or None if `tree` has classes at its top.

    Raises:
        UsageError: If the structure and the names allow both readings.
    """
    names_by_split = collections.defaultdict(list)
    other_names = []
    for name in tree:
        if split := _parse_split_name(name):
            names_by_split[split].append(name)
        else:
            other_names.append(name)
    unwrapped = {name: _unwrap_directory(root / name, subtree) for name, subtree in tree.items()}
    has_shared_classes = _have_same_subdirectories([classes for _, classes in unwrapped.values()])
    is_train_unnamed = bool(names_by_split) and "train" not in names_by_split
    if has_shared_classes and is_train_unnamed and len(other_names) == 1:
        names_by_split["train"] = [other_names.pop()]  # as with learning/ beside test/

    has_train_classes = any(len(unwrapped[name][1]) > 1 for name in names_by_split.get("train", ()))
    if has_train_classes and (len(names_by_split) > 1 or not other_names):
        names_by_split.pop("predict", None)
        names = {split: _select_name(root, split, names) for split, names in names_by_split.items()}
        train_directory, classes = unwrapped[names.pop("train")]
        directories = {"train": train_directory}
        for split, name in names.items():
            directory, subtree = _unwrap_directory(root / name, tree[name], classes)
            # Unlabeled images are often in one subdirectory, such as test/images.
            if len(subtree) > 1 or subtree.keys() & classes.keys():
                directories[split] = directory
        return directories

    if len(names_by_split) > 1 and 2 * len(other_names) <= len(tree):
        reason = "are named like splits, but no training directory has subdirectories for classes"
    elif has_shared_classes:
        reason = "have the same subdirectories, as splits do, but are not named train and test"
    elif any(len(subtree.keys() & tree.keys()) > 1 for subtree in tree.values()):
        reason = "include one that repeats the others as its subdirectories"
    elif any(_is_split_beside_classes(name, tree) for name in tree):
        reason = "include one that is named like a split"
    else:
        return None
    raise UsageError(
        f"The subdirectories of {root} ({format_list(list(tree))}) {reason}. Arrange them as "
        "train/CLASS and test/CLASS, or if they are the classes, set data.nested_classes."
    )


def _parse_split_name(name: str) -> str | None:
    """Return the split that `name` mentions, as seg_train does. Of several, train comes first."""
    words = list(map(_remove_accents, normalize_column_name(name).split()))
    for split, split_words in SPLIT_WORDS.items():
        pattern = f"({_remove_accents(split_words).replace(' ', '|')}){SPLIT_SUFFIX_PATTERN}"
        if any(re.fullmatch(_remove_accents(pattern), word) for word in words):
            return split
    return None


def _remove_accents(text: str) -> str:
    return "".join(c for c in unicodedata.normalize("NFD", text) if not unicodedata.combining(c))


def _unwrap_directory(
    directory: Path, tree: DirectoryTree, classes: Collection[str] = ()
) -> tuple[Path, DirectoryTree]:
    """Descend while there is only one subdirectory, which has others and is none of `classes`."""
    while len(tree) == 1:
        ((name, subtree),) = tree.items()
        if not subtree or name in classes:
            break
        directory, tree = directory / name, subtree
    return directory, tree


def _have_same_subdirectories(trees: list[DirectoryTree]) -> bool:
    """Return whether most subdirectories' names recur. Classes may share names such as train."""
    counts = collections.Counter(name for tree in trees for name in tree)
    shared_counts = [n for name, n in counts.items() if n > 1 and not _parse_split_name(name)]
    return len(shared_counts) > 1 and 2 * sum(shared_counts) > counts.total()


def _is_split_beside_classes(name: str, tree: Mapping[str, DirectoryTree]) -> bool:
    """A class can be a vehicle named train, but then it is nested as deeply as the others."""
    is_nested_differently = all(bool(tree[name]) != bool(tree[n]) for n in tree if n != name)
    return name.lower() in ("train", "test") and is_nested_differently


def _select_name(root: Path, split: str, names: list[str]) -> str:
    """Return the only one of `names`, or else the one that has no further words."""
    plain_names = [name for name in names if name.lower().startswith(split) and name.isalpha()]
    if len(candidates := plain_names or names) > 1:
        raise UsageError(
            f"{root} has several directories for the {split} split ({format_list(candidates)}). "
            "Merge them, or keep only one."
        )
    return candidates[0]
