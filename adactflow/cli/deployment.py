"""The `predict`, `export` and `plot` commands. They import torch only after parsing the flags."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from adactflow import files
from adactflow.errors import UsageError, format_list

if TYPE_CHECKING:
    from adactflow.deploy.inputs import PredictionInputs
    from adactflow.tasks.base import SupervisedModule

DEFAULT_OUTPUTS = {"predict": "predictions.csv", "export": "model.onnx", "plot": "curves.png"}
OUTPUT_HELP = {
    "predict": "a file for a language model's text, which is otherwise printed, or a CSV file",
    "export": "a .onnx or .pt2 file for the model, or .json for its curves",
    "plot": "a .png, .pdf or .svg file",
}
DATA_HELP = {
    "predict": "a table, .npz file or images, or a text file that holds a prompt",
    "export": "typical inputs, to calibrate --quantize and --hinges and to test the export",
}
GENERATION_OPTIONS = ("max_new_tokens", "temperature", "seed")


class _UsageErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`.")


def run_command(command: str, argv: list[str], description: str) -> None:
    args = _build_parser(command, description).parse_args(argv)
    from adactflow.checkpoints import read_checkpoint
    from adactflow.deploy.output_validation import check_output_path
    from adactflow.tasks.factory import restore_task

    checkpoint = read_checkpoint(args.ckpt_path)
    generates_text = command == "predict" and checkpoint.metadata.description.is_text
    if command == "predict":
        _check_prediction_flags(args, generates_text)
    if args.output is None and not generates_text:
        args.output = DEFAULT_OUTPUTS[command]
    if args.output is not None:
        check_output_path(args.output, args.ckpt_path, checkpoint, getattr(args, "path", None))
    task = restore_task(checkpoint).eval()
    if generates_text:
        _write_continuation(task, args)
    elif command == "predict":
        _write_predictions(task, args)
    elif command == "export":
        _export_model(task, args)
    else:
        from adactflow.plotting import curves, figures

        figure = curves.plot_activations(task.network, checkpoint.metadata.input_histograms)
        print(f"Wrote {figures.save_figure(figure, args.output)}.")


def _build_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = _UsageErrorParser(f"adactflow {command}", description=description, allow_abbrev=False)
    add_option = parser.add_argument
    add_option("--ckpt_path", required=True, help="such as RUN/checkpoints/best.ckpt")
    add_option("--output", help=f"{OUTPUT_HELP[command]} (default: {DEFAULT_OUTPUTS[command]})")
    if command in DATA_HELP:
        add_option("--data.path", dest="path", help=DATA_HELP[command])
        add_option("--data.decimal", dest="decimal", choices=".,", help="the decimal separator")
        add_option("--data.sheet", dest="sheet", help="the sheet of a workbook")
    if command == "predict":
        add_option("--trainer.accelerator", dest="accelerator", default="auto")
        add_option("--trainer.devices", dest="devices", type=int)
        add_option("--trainer.num_nodes", dest="num_nodes", type=int)
        add_option = parser.add_argument_group("language models").add_argument
        add_option("--prompt", help="the text to continue")
        add_option("--max_new_tokens", type=int, help="the most tokens to generate (default: 200)")
        add_option("--temperature", type=float, help="0 takes the likeliest tokens (default: 0.8)")
        add_option("--seed", type=int, help="the seed for sampling (default: 0)")
    if command == "export":
        inputs_help = "columns: the ONNX model takes a table's raw columns, by name"
        add_option(
            "--inputs", choices=("features", "columns"), default="features", help=inputs_help
        )
        add_option("--quantize", choices=("int8",), help="quantize an ONNX model")
        add_option("--hinges", type=int, help="reduce each AdAct to this number of hinges")
    return parser


def _check_prediction_flags(args: argparse.Namespace, generates_text: bool) -> None:
    if generates_text:
        if (args.prompt is None) == (args.path is None):
            raise UsageError("Give either --prompt, or a file of the prompt as --data.path.")
        flags = ["data.decimal", "data.sheet", "trainer.devices", "trainer.num_nodes"]
    else:
        flags = ["prompt", *GENERATION_OPTIONS]
    for flag in flags:
        if getattr(args, flag.rpartition(".")[2]) is not None:
            verb = "is" if generates_text else "is not"
            raise UsageError(f"--{flag} does not apply: {args.ckpt_path} {verb} a language model.")
    if not generates_text and args.path is None:
        raise UsageError("--data.path is required; see `adactflow predict --help`.")


def _write_continuation(task: "SupervisedModule", args: argparse.Namespace) -> None:
    from adactflow.deploy.generation import read_prompt
    from adactflow.deploy.predictor import TextPredictor
    from adactflow.run.config.schema import TrainerConfig
    from adactflow.run.isolation import isolate_process_state
    from adactflow.run.trainer import build_trainer

    prompt = read_prompt(args.prompt if args.path is None else Path(args.path))
    options = {k: v for k, v in vars(args).items() if k in GENERATION_OPTIONS and v is not None}
    with isolate_process_state():
        task.to(build_trainer(TrainerConfig(args.accelerator)).strategy.root_device)
        text = f"{prompt}{TextPredictor(task).predict(prompt, **options)}"
    if args.output is None:
        print(text)
    else:
        files.write_file(args.output, text)
        print(f"Wrote {args.output}.")


def _write_predictions(task: "SupervisedModule", args: argparse.Namespace) -> None:
    from adactflow.deploy.predictor import Predictor
    from adactflow.run import trainer as trainers
    from adactflow.run.config.schema import TrainerConfig
    from adactflow.run.isolation import isolate_process_state

    if Path(args.output).suffix.lower() not in (".csv", ".txt", ""):
        raise UsageError(
            f"Predictions are written as CSV; --output {args.output} must end in .csv."
        )
    config = TrainerConfig(args.accelerator, devices=args.devices, num_nodes=args.num_nodes)
    with isolate_process_state():
        trainer = trainers.build_trainer(config)
        predictor = Predictor(task)
        inputs = _read_inputs(task, args)
        row_count = len(inputs.samples)
        parameter_count = sum(parameter.numel() for parameter in task.parameters())
        if (
            trainers.is_on_one_gpu(trainer)
            and trainers.can_move_to_cpu(config)
            and trainers.is_small_workload(predictor.description, row_count, parameter_count)
        ):
            trainer = trainers.build_trainer(config.replace_arguments({"accelerator": "cpu"}))
        trainers.launch_ranks(trainer)
        task.to(trainer.strategy.root_device)
        columns = predictor.predict_on_all_ranks(inputs)
    if trainer.is_global_zero:
        files.write_csv(args.output, list(columns), zip(*columns.values(), strict=True))
        for note in inputs.notes:
            print(note)
        if inputs.coverage:
            print(f"Missing or unseen values: {format_list(list(map(str, inputs.coverage)))}.")
        print(f"Wrote {row_count:,} predictions to {args.output}.")


def _read_inputs(task: "SupervisedModule", args: argparse.Namespace) -> "PredictionInputs":
    from adactflow.data.tabular.errors import suggest_options
    from adactflow.deploy.predictor import create_predictor

    with suggest_options("decimal", "sheet", prefix="--data."):
        return create_predictor(task).read_inputs(args.path, args.decimal, args.sheet)


def _export_model(task: "SupervisedModule", args: argparse.Namespace) -> None:
    from adactflow.deploy import export

    if args.path is None and (args.quantize or args.hinges is not None):
        option = f"--quantize {args.quantize}" if args.quantize else f"--hinges {args.hinges}"
        raise UsageError(f"{option} needs typical inputs to calibrate on; add --data.path.")
    samples = None if args.path is None else _read_inputs(task, args).samples
    report = export.export_model(
        task, args.output, args.inputs == "columns", samples, args.quantize, args.hinges
    )
    print(f"Wrote {args.output}.")
    if report.simplification:
        error = report.simplification.output_error
        print(f"With {args.hinges} hinges, the network's outputs change by {error:.2%} (RMS).")
    elif report.max_error is not None:
        print(f"It matches the checkpoint to {report.max_error:.0e}.")
    if report.agreement:
        print(report.agreement)
    if Path(args.output).suffix.lower() != ".json":
        print(f"Its {export.METADATA_KEY} entry describes the inputs and outputs.")
