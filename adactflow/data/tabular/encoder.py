"""Encode decoded columns as features: imputation, one-hot encoding and target encoding.

The fitted state is in the schemas, because a checkpoint must hold it as plain values.
"""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer

from adactflow.data.batches import Indices
from adactflow.data.tabular.effects import Term, TrainingTargets, fit_terms
from adactflow.data.tabular.parsing import FloatArray, Mask, measure_magnitude
from adactflow.data.tabular.reading import MAX_CELLS
from adactflow.data.tabular.schema import (
    CategoricalColumn,
    ColumnSchema,
    DecodedColumn,
    DecodedTable,
    take_rows,
)
from adactflow.data.targets import LabelIndex
from adactflow.errors import UsageError, format_list

MAX_FEATURES = 10_000
MIN_LEVEL_ROWS = 2  # a level or a word that occurs once would identify its row
# A column is target-encoded if it has more repeated levels, or more rows with a level seen once.
MAX_ONE_HOT_LEVELS, MAX_UNSEEN_FRACTION = 100, 0.5
MAX_FREQUENT_LEVELS, MIN_FREQUENT_LEVEL_ROWS = 32, 100  # such levels are one-hot as well
MIN_TEXT_UNSEEN_FRACTION = 0.1  # from which a column's words are target-encoded
MAX_WORDS = 20_000
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
CJK_RANGE = "\u3040-\u9fff"
WORD_PATTERN = re.compile(rf"[{CJK_RANGE}]|[^\W_{CJK_RANGE}]+")
MAX_COVARIATE_BINS = 64


class ColumnCoverage(NamedTuple):
    """The numbers of rows in which a column gives the model no information."""

    name: str
    missing_count: int
    unseen_count: int  # rows whose level has no features
    is_low: bool  # they are most of the rows, and a far larger fraction than in training

    def __str__(self) -> str:
        counts = {"missing": self.missing_count, "unseen": self.unseen_count}
        return f"{self.name} ({', '.join(f'{n:,} {word}' for word, n in counts.items() if n)})"


class LevelLookup(NamedTuple):
    levels: LabelIndex
    features: FloatArray  # (features, levels + 1); index -1 is all zeros, for an unseen level
    words: CountVectorizer | None
    word_effects: FloatArray  # (words, targets)


class TableEncoder:
    """Applies fitted schemas. A row's features depend on that row alone."""

    def __init__(self, schemas: Iterable[ColumnSchema]) -> None:
        self.schemas = list(schemas)
        self.input_schemas = {schema.name: schema for schema in self.schemas if schema.is_input}
        self.feature_names: list[str] = []
        self.feature_slices: dict[str, slice] = {}
        self.level_lookups: dict[str, LevelLookup] = {}
        for name, schema in self.input_schemas.items():
            start = len(self.feature_names)
            self.feature_names += _list_feature_names(schema)
            self.feature_slices[name] = slice(start, len(self.feature_names))
            if schema.column_type == "category":
                self.level_lookups[name] = _build_level_lookup(schema)

    @classmethod
    def from_stored(cls, stored_columns: Iterable[Mapping[str, Any]]) -> Self:
        return cls(map(ColumnSchema.from_stored, stored_columns))

    def encode(self, table: DecodedTable, row_indices: Indices | slice, dtype: type) -> FloatArray:
        """Return an array of shape (rows, features)."""
        first = take_rows(table[next(iter(self.input_schemas))], row_indices)
        row_count = len(first.codes if isinstance(first, CategoricalColumn) else first)
        feature_count = len(self.feature_names)
        if feature_count > MAX_FEATURES or feature_count * row_count > MAX_CELLS:
            raise UsageError(
                f"The table has {feature_count:,} features and {row_count:,} rows, and the limits "
                f"are {MAX_FEATURES:,} features and {MAX_CELLS:,} values; drop columns or rows."
            )
        # In the transposed layout, each feature is written to contiguous memory.
        features: FloatArray = np.empty((feature_count, row_count), dtype)
        for name, feature_slice in self.feature_slices.items():
            features[feature_slice] = self.encode_column(name, take_rows(table[name], row_indices))
        return features.T

    def encode_column(self, name: str, column: DecodedColumn) -> FloatArray | list[NDArray[Any]]:
        """Return one column's features, with shape (features, rows)."""
        if isinstance(column, CategoricalColumn):
            levels, level_features, words, word_effects = self.level_lookups[name]
            cells, codes = column.remove_unused_levels()
            values = level_features[:, list(map(levels.find_index, cells))]
            if words is not None:
                values = np.vstack([values, (words.transform(cells) @ word_effects).T])
            return values[:, codes]
        schema = self.input_schemas[name]
        components = _extract_components(schema, column)
        is_missing = np.isnan(column)
        if is_missing.any():
            for key, fill_value in schema.fill_values.items():
                components[key] = np.where(is_missing, fill_value, components[key])
        features = [components[key] for key in schema.fill_values]
        return [*features, is_missing] if schema.has_missing_indicator else features

    def measure_coverage(self, table: DecodedTable) -> list[ColumnCoverage]:
        """Count the missing and unseen values of each column that has any."""
        coverages = []
        for name, schema in self.input_schemas.items():
            levels = self.level_lookups[name].levels if name in self.level_lookups else None
            is_missing, is_usable = _find_usable_rows(schema, table[name], levels)
            if not is_usable.all():
                limit = min(schema.usable_fraction / 2, schema.usable_fraction - 0.25)
                is_low = len(is_usable) >= 10 and bool(is_usable.mean() < limit)
                counts = int(is_missing.sum()), int((~is_usable & ~is_missing).sum())
                coverages.append(ColumnCoverage(name, *counts, is_low))
        return coverages


def _find_usable_rows(
    schema: ColumnSchema, column: DecodedColumn, levels: Any
) -> tuple[Mask, Mask]:
    """Return which rows are missing, and which have a number, words or one of the `levels`."""
    if not isinstance(column, CategoricalColumn):
        return np.isnan(column), ~np.isnan(column)
    is_missing = np.array([not level for level in column.levels])
    is_known = [bool(schema.word_effects) or levels.find_index(k) >= 0 for k in column.levels]
    return is_missing[column.codes], (is_known & ~is_missing)[column.codes]


def _extract_components(schema: ColumnSchema, values: FloatArray) -> dict[str, FloatArray]:
    """Return the numeric features of `values`. Checkpoints store these keys."""
    if schema.column_type != "date":
        return {"value": values}
    days = np.floor(values)
    months = np.nan_to_num(days).astype("datetime64[D]").astype("datetime64[M]").astype(int)
    return {
        "days since 1970": values,
        "month": np.where(np.isnan(values), np.nan, months % 12 + 1),
        "weekday": (days + 3) % 7,  # Monday is 0, and 1970 began on a Thursday
        "hour": np.round(24 * (values - days), 6),
    }


def _list_feature_names(schema: ColumnSchema) -> list[str]:
    name = schema.name
    names = [name if key == "value" else f"{name}: {key}" for key in schema.fill_values]
    if schema.has_missing_indicator:
        names.append(f"{name} is missing")
    names += [f"{name} is {level}" for level in schema.one_hot_levels]
    for label, effects in (("mean target", schema.level_effects), ("words", schema.word_effects)):
        names += [f"{name}: {label} {i}" for i in range(len(next(iter(effects.values()), [])))]
    return names


def _build_level_lookup(schema: ColumnSchema) -> LevelLookup:
    levels = LabelIndex(schema.known_levels)
    features = np.zeros((len(schema.one_hot_levels), len(schema.known_levels) + 1))
    features[range(len(features)), list(map(levels.find_index, schema.one_hot_levels))] = 1
    if schema.level_effects:
        effects = np.transpose(list(schema.level_effects.values()))
        features = np.vstack([features, np.pad(effects, ((0, 0), (0, 1)))])
    words = _create_vectorizer(vocabulary=[*schema.word_effects]) if schema.word_effects else None
    return LevelLookup(levels, features, words, np.array(list(schema.word_effects.values())))


def _create_vectorizer(**options: Any) -> CountVectorizer:
    return CountVectorizer(analyzer=_split_words, binary=True, dtype=np.float64, **options)


def _split_words(text: str) -> list[str]:
    """Return the lowercase words of `text`, after an empty word whose effect is the intercept."""
    return ["", *WORD_PATTERN.findall(text.lower())]


def fit_schemas(
    schemas: Sequence[ColumnSchema],
    table: DecodedTable,
    row_indices: Indices,
    training: TrainingTargets,
) -> tuple[list[ColumnSchema], dict[str, FloatArray]]:
    """Fit `schemas` on the training rows, and drop the columns that give no feature.

    Returns:
        The schemas, and by column the training rows' out-of-fold values of its last features.
        Otherwise each row's own target would leak into its features, unlike a new row's.
    """
    fitted: dict[str, ColumnSchema] = {}
    terms: dict[tuple[str, str], Term] = {}  # by the column and the field that takes the effects
    # The order affects the effects, and so must not depend on the file's column order.
    for schema in sorted((s for s in schemas if s.is_input), key=lambda s: s.name.casefold()):
        if isinstance(column := take_rows(table[schema.name], row_indices), CategoricalColumn):
            fitted[schema.name], column_terms = _fit_categorical(schema, column)
            terms |= {(schema.name, field): term for field, term in column_terms.items()}
        else:
            fitted[schema.name] = _fit_numeric(schema, column, training.weights)
    covariates = [
        term
        for name, schema in fitted.items()
        if terms and (name, "level_effects") not in terms
        for term in _create_covariate_terms(schema, take_rows(table[name], row_indices))
    ]
    out_of_fold = collections.defaultdict(list)
    selects_terms = any(map(_list_feature_names, fitted.values()))  # a model needs a feature
    for (name, field), term in fit_terms(terms, covariates, training, selects_terms).items():
        changes: dict[str, Any] = {field: term.effects}
        fitted[name] = replace(fitted[name], **changes)
        out_of_fold[name].append(term.out_of_fold)
    for name, schema in fitted.items():
        if _list_feature_names(schema):
            column = take_rows(table[name], row_indices)
            _, is_usable = _find_usable_rows(schema, column, LabelIndex(schema.known_levels))
            fitted[name] = replace(schema, usable_fraction=float(is_usable.mean()))
        else:
            reason = "unrelated to the target" if name in dict(terms.keys()) else "constant"
            fitted[name] = ColumnSchema(name, schema.position, "drop", reason)
    schemas = [fitted.get(schema.name, schema) for schema in schemas]
    if not any(schema.is_input for schema in schemas):
        dropped = summarize_schemas(schemas).get("Dropped", ["the table has only targets"])
        raise UsageError(f"No column remains as an input: {format_list(dropped)}.")
    return schemas, {name: np.hstack(values) for name, values in out_of_fold.items()}


def _fit_numeric(schema: ColumnSchema, column: FloatArray, weights: FloatArray) -> ColumnSchema:
    is_present = ~np.isnan(column)
    if not is_present.any():
        return schema
    if (max_magnitude := measure_magnitude(column)) > np.finfo(np.float32).max.item():
        raise UsageError(
            f"Column {schema.name!r} has a value of {max_magnitude:g}, beyond the range of "
            "float32; remove the value, or rescale the column."
        )
    options: Any = {"weights": weights[is_present], "method": "inverted_cdf"}
    fill_values = {
        key: float(np.quantile(values, 0.5, **options) if np.ptp(weights) else np.median(values))
        for key, values in _extract_components(schema, column[is_present]).items()
        if values.min() < values.max()
    }
    return replace(
        schema,
        max_magnitude=max_magnitude,
        fill_values=fill_values,
        has_missing_indicator=not is_present.all(),
    )


def _fit_categorical(
    schema: ColumnSchema, column: CategoricalColumn
) -> tuple[ColumnSchema, dict[str, Term]]:
    """Return the schema with its one-hot levels, and a term for each field of effects to fit."""
    levels, codes = column = column.merge_spellings().remove_unused_levels()
    if len(levels) < 2:
        return schema, {}
    terms, counts = {}, column.count_rows()
    repeated = np.flatnonzero(counts >= MIN_LEVEL_ROWS)
    one_hot = sorted(repeated, key=lambda code: (-counts[code], levels[code]))
    unseen_fraction = 1 - counts[repeated].sum() / len(codes)
    if len(one_hot) > MAX_ONE_HOT_LEVELS or (one_hot and unseen_fraction > MAX_UNSEEN_FRACTION):
        indicators = sparse.eye_array(len(levels), format="csc")[:, one_hot].tocsr()
        terms["level_effects"] = Term(codes, indicators, [levels[code] for code in one_hot])
        one_hot = [c for c in one_hot[:MAX_FREQUENT_LEVELS] if counts[c] >= MIN_FREQUENT_LEVEL_ROWS]
    if unseen_fraction >= MIN_TEXT_UNSEEN_FRACTION:
        words = _create_vectorizer(min_df=MIN_LEVEL_ROWS, max_features=MAX_WORDS)
        indicators = sparse.csr_array(words.fit_transform(levels))
        terms["word_effects"] = Term(codes, indicators, words.get_feature_names_out().tolist())
    return replace(schema, one_hot_levels=sorted(levels[c] for c in one_hot if levels[c])), terms


def _create_covariate_terms(schema: ColumnSchema, column: DecodedColumn) -> list[Term]:
    """Return a term for a category's levels, or for the quantile bins of each numeric feature."""
    if isinstance(column, CategoricalColumn):
        return [Term(column.codes)] if schema.one_hot_levels else []
    quantiles = np.linspace(0, 1, min(int(len(column) ** 0.5), MAX_COVARIATE_BINS))
    components = map(_extract_components(schema, column).__getitem__, schema.fill_values)
    return [
        Term(np.searchsorted(np.nanquantile(values, quantiles), values).astype(np.uint8))
        for values in components
    ]


def summarize_schemas(schemas: Sequence[ColumnSchema]) -> dict[str, list[str]]:
    """Return the column names, grouped under a heading for each encoding."""
    summary = collections.defaultdict(list)
    for schema in schemas:
        if schema.word_effects:
            summary["Text"].append(f"{schema.name} ({len(schema.word_effects) - 1} words)")
        elif schema.column_type == "category":
            heading = "Target-encoded categories" if schema.level_effects else "Categories"
            summary[heading].append(f"{schema.name} ({len(schema.known_levels)})")
        elif schema.column_type == "drop":
            summary["Dropped"].append(f"{schema.name} ({schema.drop_reason})")
        elif schema.is_input:
            summary[f"{schema.column_type.title()}s"].append(schema.name)
        if schema.has_missing_indicator:
            summary["Missing values filled with the median and flagged"].append(schema.name)
    return summary
