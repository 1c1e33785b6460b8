"""Export a model as a program of standard operators, and verify it against the checkpoint."""

import contextlib
import copy
import dataclasses
import io
import json
import logging
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from adactflow import files
from adactflow.activations.simplification import SimplificationReport, simplify
from adactflow.data.metadata import Description, needs_float64
from adactflow.deploy.agreement import Agreement, DataSample, draw_sample, measure_agreement
from adactflow.deploy.export_metadata import describe_curves, describe_inputs, describe_outputs
from adactflow.deploy.predictor import Inference, Predictor, load
from adactflow.errors import UsageError, check_choice
from adactflow.tasks.base import SupervisedModule

MAX_EXPORT_ERROR = 1e-4
VERIFIED_BATCH_SIZES = (1, 7)
METADATA_KEY = "adactflow.json"
ONNX_OPSET = 20  # the first with StringSplit
# ONNX Runtime has no float64 kernels for these functions.
FLOAT32_ONLY_FUNCTIONS = (
    F.avg_pool2d, F.celu, F.conv1d, F.conv2d, F.elu, F.gelu, F.hardsigmoid, F.hardswish,
    F.leaky_relu, F.mish, F.prelu, F.selu, F.softplus, F.softsign, torch.erf,
)  # fmt: skip

BatchFunction = Callable[[Any], NDArray[Any]]


class SerializedProgram(NamedTuple):
    content: bytes
    run: BatchFunction  # executes the program as loaded from `content`


@dataclasses.dataclass(frozen=True)
class ExportReport:
    """The checks of an export.

    Attributes:
        max_error: The error on random inputs against the model that was exported, after any
            reduction of its hinges. It is None for int8 and for a .json file.
        agreement: The comparison with the checkpoint on `data`, if that was given.
        simplification: The errors of reducing the hinges, if `hinges` was given.

    Example:
        >>> report = adactflow.export(run.checkpoint, "curves.json", data=table, hinges=4)
        >>> error = report.agreement.mean_error
    """

    max_error: float | None
    agreement: Agreement | None
    simplification: SimplificationReport | None


def export(
    checkpoint: str | os.PathLike[str] | Predictor,
    output: str | os.PathLike[str],
    *,
    data: Any = None,
    quantize: str | None = None,
    hinges: int | None = None,
    inputs: str = "features",
) -> ExportReport:
    """Write a model as ONNX or a `torch.export` program, or its curves as JSON.

    Args:
        checkpoint: A checkpoint that `fit` wrote, or the result of `load`, which is not modified.
        output: The file to write, with the extension .onnx, .pt2 or .json.
        data: Typical inputs, in any form that `Predictor.predict` takes. `quantize` and `hinges`
            calibrate on some of its rows, and the export is compared with the checkpoint on others.
        quantize: "int8" quantizes an ONNX model's weights and activations.
        hinges: Reduce each AdAct to this number of hinges, as `simplify` does.
        inputs: With "columns", an ONNX model takes a table's raw columns instead of its features.

    Returns:
        The results of the checks.

    Example:
        >>> report = adactflow.export(run.checkpoint, "model.onnx", data=table)
    """
    if not isinstance(checkpoint, str | os.PathLike | Predictor):
        raise UsageError(
            f"checkpoint must be a path or the result of load, got a {type(checkpoint).__name__}."
        )
    check_choice("inputs", inputs, ("features", "columns"))
    if data is None and (quantize is not None or hinges is not None):
        argument = f"hinges={hinges!r}" if quantize is None else f"quantize={quantize!r}"
        raise UsageError(f"{argument} needs typical inputs to calibrate on; pass them as data.")
    predictor = checkpoint if isinstance(checkpoint, Predictor) else load(checkpoint)
    samples = None if data is None else predictor.read_inputs(data).samples
    trained = predictor.module.trained
    return export_model(trained, Path(output), inputs == "columns", samples, quantize, hinges)


def export_model(
    trained: SupervisedModule,
    path: str | Path,
    raw_columns: bool = False,
    samples: Any = None,
    quantize: str | None = None,
    hinges: int | None = None,
) -> ExportReport:
    """Export a task. `samples` is the data as `Predictor.read_inputs` returns it."""
    extension = Path(path).suffix.lower()
    check_choice("export format", extension, (".onnx", ".pt2", ".json"))
    module = original = _ExportedModule(trained).eval()
    description = module.description
    if description.is_text and extension != ".json":
        raise UsageError(
            f"A language model cannot be exported as {extension}; export its curves as .json, or "
            "call save_pretrained on its network."
        )
    if raw_columns and not (extension == ".onnx" and description.columns):
        raise UsageError("Only the .onnx export of a table model can take raw columns as inputs.")
    if quantize is not None:
        check_choice("quantize", quantize, ("int8",))
        if extension != ".onnx":
            raise UsageError(f"Only a .onnx export can be quantized, not {path}.")
    sample = DataSample([], [])
    if samples is not None:
        sample = draw_sample(samples, description, quantize is not None or hinges is not None)
    simplification = None
    if hinges is not None:
        module = copy.deepcopy(original)
        network_inputs = map(trained.prepare_inputs, sample.calibration)
        simplification = simplify(module.trained.network, network_inputs, hinges)

    max_error = None
    if extension == ".json":
        curves = json.dumps(describe_curves(module.trained.network))
        program = SerializedProgram(curves.encode(), module.predict)
    else:
        metadata = {
            "inputs": describe_inputs(description, raw_columns),
            "outputs": describe_outputs(description, module.output_dtype),
        }
        calibration = sample.calibration if quantize else None
        program = _serialize_program(module, extension, json.dumps(metadata, indent=1), calibration)
        if quantize is None:
            batches = [_sample_inputs(description, size) for size in VERIFIED_BATCH_SIZES]
            max_error = _verify_outputs(program.run, module.predict, batches, description)
    agreement = None
    if sample.comparison:
        actual, expected = (
            np.concatenate([run(batch) for batch in sample.comparison])
            for run in (program.run, original.predict)
        )
        agreement = measure_agreement(actual, expected, description)
    content = _prepend_encoder(program, Predictor(trained)) if raw_columns else program.content
    files.write_file(path, content)
    return ExportReport(max_error, agreement, simplification)


def _prepend_encoder(program: SerializedProgram, predictor: Predictor) -> bytes:
    """Return `program` with raw columns as inputs, verified against the encoder of `predictor`."""
    from adactflow.deploy import onnx_encoder  # onnx is slow to import

    content = onnx_encoder.prepend_encoder(program.content, predictor.encoder)
    session = _create_onnx_session(content)
    _verify_outputs(
        lambda columns: session.run(None, columns)[0],
        lambda columns: program.run(torch.tensor(predictor.read_inputs(columns).samples)),
        [onnx_encoder.sample_columns(predictor.encoder, size) for size in VERIFIED_BATCH_SIZES],
        predictor.description,
    )
    return content


def _verify_outputs(
    run: BatchFunction, run_reference: BatchFunction, batches: list[Any], description: Description
) -> float:
    """Return the maximum error of `run` on `batches`, or raise if it is too large."""
    actual, expected = (np.concatenate(list(map(f, batches))) for f in (run, run_reference))
    # The error is in probability, or relative to the target's spread or distance from its mean.
    distance = np.abs(expected - np.array(description.target_mean or [0.0]))
    scale = np.maximum(description.target_std or [1.0], distance)
    max_error = float((np.abs(actual - expected) / scale).max())
    if not max_error <= MAX_EXPORT_ERROR:  # true for NaN too
        raise UsageError(
            f"The export differs from the checkpoint by {max_error:.1e}, more than "
            f"{MAX_EXPORT_ERROR:.0e}, so it was not written; try the other format."
        )
    return max_error


def _sample_inputs(description: Description, batch_size: int) -> Tensor:
    """Return random inputs with the training data's means and standard deviations."""
    shape = [-1] + [1] * (len(description.input_shape) - 1)
    mean, std = np.reshape(description.input_mean, shape), np.reshape(description.input_std, shape)
    noise = np.random.default_rng(batch_size).normal(size=(batch_size, *description.input_shape))
    return torch.tensor((mean + std * noise).astype(description.input_dtype))


class _ExportedModule(Inference):
    def __init__(self, trained: SupervisedModule) -> None:
        super().__init__(trained)
        is_float64 = needs_float64(self.description.target_mean, self.description.target_std)
        self.output_dtype = torch.float64 if is_float64 else torch.float32

    def forward(self, inputs: Tensor) -> Tensor:
        with _Float32Fallback() if torch.onnx.is_in_onnx_export() else contextlib.nullcontext():
            return super().forward(inputs).to(self.output_dtype)

    @torch.no_grad()
    def predict(self, inputs: Tensor) -> NDArray[Any]:
        return self(inputs).numpy()


class _Float32Fallback(TorchFunctionMode):
    """Runs float64 calls of `FLOAT32_ONLY_FUNCTIONS` in float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in FLOAT32_ONLY_FUNCTIONS or not args or args[0].dtype != torch.float64:
            return func(*args, **kwargs)
        float32_args = (arg.float() if isinstance(arg, Tensor) else arg for arg in args)
        return func(*float32_args, **kwargs).double()


def _serialize_program(
    module: Inference, extension: str, metadata: str, calibration: list[Tensor] | None
) -> SerializedProgram:
    """Serialize `module`, in int8 if it has `calibration` batches."""
    example = _sample_inputs(module.description, 3)
    for logger_name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporters' internal deprecations
        try:
            if extension == ".pt2":
                return _serialize_pt2(module, example, metadata)
            return serialize_onnx(module, example, metadata, calibration)
        except UsageError:
            raise
        except Exception as error:  # the errors of the exporters and the runtime share no base
            reason = str(error.__cause__ or error).strip().partition("\n")[0][:300]
            raise UsageError(
                f"The model cannot be exported as {extension} ({reason}); try the other format."
            ) from error


def serialize_onnx(
    module: nn.Module, example: Tensor, metadata: str, calibration: list[Tensor] | None
) -> SerializedProgram:
    import onnx_ir  # slow to import, as are the next two

    from adactflow.deploy import onnx_curves, quantization

    def trace_module() -> onnx_ir.Model:
        program = torch.onnx.export(
            module,
            (example,),
            input_names=["inputs"],
            output_names=["outputs"],
            dynamic_shapes=({0: "batch"},),
            opset_version=ONNX_OPSET,
            verbose=False,
        )
        assert program is not None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, which contain local paths
        return program.model

    if calibration is None:
        model = onnx_curves.trace_float_model(module, trace_module)
    else:
        model = quantization.trace_int8_model(module, trace_module, calibration)
    model.metadata_props[METADATA_KEY] = metadata
    content = onnx_ir.to_proto(model).SerializeToString()
    session = _create_onnx_session(content)
    return SerializedProgram(content, lambda batch: session.run(None, {"inputs": batch.numpy()})[0])


def _create_onnx_session(content: bytes) -> Any:
    import onnxruntime  # slow to import

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def _serialize_pt2(module: nn.Module, example: Tensor, metadata: str) -> SerializedProgram:
    dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(module, (example,), dynamic_shapes=dynamic_shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it contains local paths
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={METADATA_KEY: metadata})
    loaded = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return SerializedProgram(buffer.getvalue(), lambda batch: loaded(batch).detach().numpy())
