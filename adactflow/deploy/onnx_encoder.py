"""Express a `TableEncoder` in ONNX, so that an exported model takes a table's raw columns.

The graph computes the encoder's features, or fails on a cell that it cannot normalize or parse.
"""

import functools
import itertools
import re
import unicodedata
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from adactflow.data.tabular.encoder import CJK_RANGE, LevelLookup, TableEncoder
from adactflow.data.tabular.parsing import MISSING_TOKENS
from adactflow.data.tabular.schema import SPREADSHEET_ERROR, ColumnSchema
from adactflow.data.targets import BOOLEAN_SYNONYMS, NUMBER_PATTERN, LabelIndex

NAME_PREFIX = "adactflow/"  # keeps internal value names distinct from the column names
ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 3
CONTRIB_DOMAIN = "com.microsoft"  # ONNX Runtime's, for the only operator that finds words
UNLISTED = -2  # the index of a cell that is in no lookup table
ISO_DATE = (
    r"[1-9]\d{3}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
    r"([T ]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d{1,6})?)?)?"
)
WORD = rf"[{CJK_RANGE}]|([^\PL{CJK_RANGE}]|[^\PN{CJK_RANGE}])+"  # `WORD_PATTERN`, for RE2
INTERCEPT_WORD = CJK_RANGE[0]  # an unassigned character, which stands for the empty word
# `str.lower` maps these by context, or to ASCII letters.
IRREGULAR_CAPITALS = (
    "\N{GREEK CAPITAL LETTER SIGMA}\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}\N{KELVIN SIGN}"
)
EPOCH_DAY_NUMBER = 719_469.0  # of 1970-01-01, in the count of `_add_days_since_epoch`


class _GraphBuilder:
    """Collects ONNX nodes. Each method adds nodes and returns the names of their results."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._names = (f"{NAME_PREFIX}column/{index}" for index in itertools.count())

    def emit(self, operator: str, *inputs: Any, output_count: int = 1, **attributes: Any) -> str:
        """Add a node. A string input is a value's name; any other input is a constant."""
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output_names = [next(self._names) for _ in range(output_count)]
        self.nodes.append(helper.make_node(operator, names, output_names, **attributes))
        return output_names[0]

    def add_constant(self, value: Any) -> str:
        array = np.array(value, object) if isinstance(value, str) else np.asarray(value)
        self.constants.append(numpy_helper.from_array(array, next(self._names)))
        return self.constants[-1].name

    def split_string(self, text: str, delimiter: str, field_count: int) -> list[str]:
        fields = self.emit("StringSplit", text, output_count=2, delimiter=delimiter)
        return [self.emit("Gather", fields, np.int64(i), axis=1) for i in range(field_count)]

    def floor_divide(self, value: str, divisor: float) -> str:
        return self.emit("Floor", self.emit("Div", value, divisor))

    def match_regex(self, text: str, pattern: str) -> str:
        return self.emit("RegexFullMatch", text, pattern=f"(?s){pattern}")

    def look_up(self, text: str, index_by_key: dict[str, int]) -> str:
        keys, indices = zip(*sorted(index_by_key.items()), strict=True)
        attributes: dict[str, Any] = {"keys_strings": keys, "values_int64s": indices}
        return self.emit(
            "LabelEncoder", text, domain=ML_DOMAIN, default_int64=UNLISTED, **attributes
        )

    def reject_rows(self, value: str, is_invalid: str, message: str) -> str:
        """Pass numeric `value` through a node that fails with `message` if a row `is_invalid`."""
        # ONNX has no assertion, but an index that is out of range is an error that names its node.
        index = self.emit("ReduceMax", self.emit("Cast", is_invalid, to=TensorProto.INT64))
        checked = self.emit("Gather", self.emit("Unsqueeze", value, [0]), index, name=message)
        return self.emit("Squeeze", checked, [0])


def prepend_encoder(content: bytes, encoder: TableEncoder) -> bytes:
    """Return the serialized model `content` with one input for each of the encoder's columns."""
    model = onnx.compose.add_prefix(onnx.load_from_string(content), NAME_PREFIX)
    (features,) = model.graph.input
    (output,) = model.graph.output
    builder = _GraphBuilder()
    blocks, inputs = [], []
    for name, schema in encoder.input_schemas.items():
        if schema.column_type == "category":
            blocks += _add_categorical_features(builder, schema, encoder.level_lookups[name])
        else:
            blocks.append(_add_numeric_features(builder, schema))
        is_text = schema.column_type in ("category", "date")
        element_type = TensorProto.STRING if is_text else TensorProto.DOUBLE
        inputs.append(helper.make_tensor_value_info(name, element_type, ["batch"]))
    concatenated = builder.emit("Concat", *blocks, axis=1)
    feature_type = features.type.tensor_type.elem_type
    cast = helper.make_node("Cast", [concatenated], [features.name], to=feature_type)
    output_name = "outputs_" if "outputs" in encoder.input_schemas else "outputs"
    rename = helper.make_node("Identity", [output.name], [output_name])
    output.name = output_name

    nodes = [*builder.nodes, cast, *model.graph.node, rename]
    model.graph.ClearField("node")
    model.graph.ClearField("input")
    model.graph.node.extend(nodes)
    model.graph.input.extend(inputs)
    model.graph.initializer.extend(builder.constants)
    model.opset_import.append(helper.make_opsetid(ML_DOMAIN, ML_OPSET))
    if any(schema.word_effects for schema in encoder.schemas):
        model.opset_import.append(helper.make_opsetid(CONTRIB_DOMAIN, 1))
    return model.SerializeToString()


def sample_columns(encoder: TableEncoder, row_count: int) -> dict[str, NDArray[Any]]:
    """Return random raw columns, with missing values and unseen levels, to verify an export."""
    generator = np.random.default_rng(row_count)
    columns = {}
    for name, schema in encoder.input_schemas.items():
        median = next(iter(schema.fill_values.values()), 0.0)
        if schema.column_type in ("number", "duration"):
            choices = np.append(median * generator.uniform(0.5, 1.4, 6), np.nan)
        elif schema.column_type == "date":
            times = (1440 * (median + generator.uniform(-200, 200, 6))).astype("datetime64[m]")
            choices = np.array([*map(str, times), str(times[0])[:10], ""], object)
        else:
            text = " ".join([*schema.word_effects][:: 1 + len(schema.word_effects) // 20]).strip()
            choices = np.array([*schema.known_levels, text, "", "\N{SNOWMAN}"], object)
        columns[name] = generator.choice(choices, row_count)
    return columns


def _add_categorical_features(
    builder: _GraphBuilder, schema: ColumnSchema, lookup: LevelLookup
) -> list[str]:
    emit, levels = builder.emit, lookup.levels
    # Every system has the C locale, which lowercases only ASCII.
    letters = "".join([*levels.index_by_normalized_label, *schema.word_effects])
    is_ascii = all(c.isascii() or c == c.upper() for c in set(letters))
    options: dict[str, Any] = {"is_case_sensitive": 1, "locale": "C" if is_ascii else "C.UTF-8"}
    lowercase = emit("StringNormalizer", schema.name, case_change_action="LOWER", **options)

    exact = {
        unicodedata.normalize(form, level): levels.find_index(level)
        for level in ("", *levels.index_by_label)
        for form in ("NFC", "NFD")
    }
    index = builder.look_up(schema.name, exact)
    spelled_index = builder.look_up(lowercase, _list_lowercase_spellings(levels))
    index = emit("Where", emit("Equal", index, UNLISTED), spelled_index, index)
    is_ambiguous = builder.match_regex(lowercase, _build_unnormalized_pattern(levels))
    is_invalid = emit("And", emit("Equal", index, UNLISTED), is_ambiguous)
    index = builder.reject_rows(
        emit("Max", index, -1), is_invalid, f"{schema.name}: trim the cell, or spell it as trained"
    )
    blocks = [emit("Gather", lookup.features.T, index, axis=0)] if len(lookup.features) else []
    return [*blocks, _add_word_features(builder, schema, lowercase)] if lookup.words else blocks


def _list_lowercase_spellings(levels: LabelIndex) -> dict[str, int]:
    """Return the index that `levels` finds for common spellings other than a level's own."""
    index_by_spelling: dict[str, int] = {}
    width = max((len(level) for level in levels.index_by_label if level.isdecimal()), default=0)
    for key, index in levels.index_by_normalized_label.items():
        spellings = [key, *(word for word, digit in BOOLEAN_SYNONYMS.items() if digit == key)]
        spellings += [f"{word}." for word in spellings if re.search(r"\w$", word)]
        if key.isdecimal():
            spellings += [f"{key}.0", *(key.zfill(length + 1) for length in range(width))]
        index_by_spelling |= dict.fromkeys(spellings, index)
    return index_by_spelling | dict.fromkeys(MISSING_TOKENS, levels.find_index(""))


def _build_unnormalized_pattern(levels: LabelIndex) -> str:
    """Match the unlisted lowercase cells that `levels` might find, and those that are errors."""
    keys = levels.index_by_normalized_label
    characters = set("".join(_list_lowercase_spellings(levels)))
    alphabet = characters | set(unicodedata.normalize("NFD", "".join(keys)))
    patterns = [r"[\s\pZ\x0b\x1c-\x1f\x85].*", r".*[\s\pZ\x0b\x1c-\x1f\x85]"]
    patterns.append(f"(?i:{SPREADSHEET_ERROR})")
    aliases = (c for c, folded in _list_folded_characters() if folded <= alphabet)
    patterns.append(f".*[{''.join(c for c in aliases if c not in characters)}].*")
    if any(map(NUMBER_PATTERN.fullmatch, keys)):
        width = max(len(level) if level.isdecimal() else 1 for level in levels.index_by_label)
        patterns += [
            rf"0\d{{{width},}}",
            r"(\+\d+|-0\d*|-?0\d+[.,]\d*|-?\d+(,\d*|\.\d*0|\.\d{15,}|\.0000\d+))\.?",
            r"[-+]?\d+[.,]?\d*e[-+]?\d+\.?|0\d+\.|-?\d+\.\.",
        ]
    return "|".join(patterns)


@functools.cache
def _list_folded_characters() -> list[tuple[str, set[str]]]:
    """Return each non-ASCII character with those of its case-folded normal form."""
    characters = filter(str.isprintable, map(chr, range(0x80, 0x30000)))
    return [
        (c, set(unicodedata.normalize("NFKC", c).casefold()))
        for c in (*characters, *"\xa0\u202f\u205f\u3000", *map(chr, range(0x2000, 0x200B)))
    ]


def _add_word_features(builder: _GraphBuilder, schema: ColumnSchema, lowercase: str) -> str:
    emit = builder.emit
    is_missing = builder.match_regex(lowercase, "|".join(map(re.escape, MISSING_TOKENS)))
    text = emit("Where", is_missing, builder.add_constant(""), lowercase)
    text = emit("StringConcat", builder.add_constant(INTERCEPT_WORD), text)
    options: dict[str, Any] = {"mark": 0, "mincharnum": 1, "pad_value": " ", "tokenexp": WORD}
    words = emit("Tokenizer", text, domain=CONTRIB_DOMAIN, **options)
    is_present = emit(
        "TfIdfVectorizer",
        words,
        mode="IDF",
        min_gram_length=1,
        max_gram_length=1,
        max_skip_count=0,
        pool_strings=[word or INTERCEPT_WORD for word in schema.word_effects],
        ngram_counts=[0],
        ngram_indexes=range(len(schema.word_effects)),
    )
    indicators = emit("Cast", is_present, to=TensorProto.DOUBLE)
    features = emit("MatMul", indicators, list(schema.word_effects.values()))
    is_invalid = builder.match_regex(schema.name, f".*[{IRREGULAR_CAPITALS}].*")
    return builder.reject_rows(features, is_invalid, f"{schema.name}: lowercase the text")


def _add_numeric_features(builder: _GraphBuilder, schema: ColumnSchema) -> str:
    emit, name = builder.emit, schema.name
    if schema.column_type == "date":
        is_missing = emit("Equal", name, builder.add_constant(""))
        is_date = builder.match_regex(name, ISO_DATE)
        text = emit("Where", is_date, name, builder.add_constant("1970-01-01"))
        components, has_no_such_day = _add_date_components(builder, text, schema.date_resolution)
        is_invalid = emit("Or", has_no_such_day, emit("Not", emit("Or", is_date, is_missing)))
        problem = "write dates as 2024-12-31T23:59"
    else:
        is_missing, components = emit("IsNaN", name), {"value": name}
        limit = schema.max_fraction if schema.unit == "%" else np.finfo(float).max
        is_invalid = emit("Greater", emit("Abs", name), float(limit))
        problem = "the value is out of range"
    features = [emit("Where", is_missing, v, components[k]) for k, v in schema.fill_values.items()]
    if schema.has_missing_indicator:
        features.append(emit("Cast", is_missing, to=TensorProto.DOUBLE))
    block = emit("Concat", *(emit("Unsqueeze", feature, [1]) for feature in features), axis=1)
    return builder.reject_rows(block, is_invalid, f"{name}: {problem}")


def _add_date_components(
    builder: _GraphBuilder, text: str, resolution: str
) -> tuple[dict[str, str], str]:
    """Return the encoder's features of an `ISO_DATE`, and whether its month lacks its day."""
    emit = builder.emit

    def split_padded(value: str, delimiter: str, suffix: str, field_count: int) -> list[str]:
        padded = emit("StringConcat", value, builder.add_constant(suffix))
        return builder.split_string(padded, delimiter, field_count)

    # The suffixes give every row the same fields, whether a time follows "T", a space or nothing.
    before_t, after_t = split_padded(text, "T", " 0:0T", 2)
    spaced = emit("StringConcat", before_t, builder.add_constant(" "))
    date, time = builder.split_string(emit("StringConcat", spaced, after_t), " ", 2)
    fields = builder.split_string(date, "-", 3) + split_padded(time, ":", ":0", 3)
    year, month, day, hour, minute, second = (
        emit("Cast", field, to=TensorProto.DOUBLE) for field in fields
    )
    if resolution != "m":
        minute = emit("Add", minute, emit("Div", second, 60.0))

    days = _add_days_since_epoch(builder, year, month, day)
    next_month = _add_days_since_epoch(builder, year, emit("Add", month, 1.0), 1.0)
    hours = emit("Add", hour, emit("Div", minute, 60.0))
    days_since_monday = emit("Add", days, 3.0)
    whole_weeks = builder.floor_divide(days_since_monday, 7.0)
    components = {
        "days since 1970": emit("Add", days, emit("Div", hours, 24.0)),
        "month": month,
        "weekday": emit("Sub", days_since_monday, emit("Mul", whole_weeks, 7.0)),
        "hour": emit("Div", emit("Round", emit("Mul", hours, 1e6)), 1e6),
    }
    return components, emit("GreaterOrEqual", days, next_month)


def _add_days_since_epoch(builder: _GraphBuilder, year: str, month: str, day: str | float) -> str:
    emit = builder.emit
    # January and February count as months 13 and 14 of the previous year. The leap day is then
    # last, and (153 * month - 457) // 5 days lie between 1 March and the start of a month.
    year_offset = builder.floor_divide(emit("Sub", month, 3.0), 12.0)
    year = emit("Add", year, year_offset)
    month = emit("Sub", month, emit("Mul", year_offset, 12.0))
    days_before_month = builder.floor_divide(emit("Sub", emit("Mul", month, 153.0), 457.0), 5.0)
    days = emit("Add", emit("Add", day, emit("Mul", year, 365.0)), days_before_month)
    for leap_period, operator in ((4.0, "Add"), (100.0, "Sub"), (400.0, "Add")):
        days = emit(operator, days, builder.floor_divide(year, leap_period))
    return emit("Sub", days, EPOCH_DAY_NUMBER)
