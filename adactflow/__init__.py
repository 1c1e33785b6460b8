"""Learnable activation functions for PyTorch that cost about what ReLU costs."""

import importlib
from typing import TYPE_CHECKING

from adactflow.integrations.import_hooks import install_import_hooks
from adactflow.migrations.pickles import install_finder

if TYPE_CHECKING:
    from adactflow.activations.adact import AdAct as AdAct
    from adactflow.activations.adact import refine as refine
    from adactflow.activations.apl import APL as APL
    from adactflow.activations.calibration import calibrate as calibrate
    from adactflow.activations.maxout import Maxout as Maxout
    from adactflow.activations.parameters import curve_parameters as curve_parameters
    from adactflow.activations.parameters import parameter_groups as parameter_groups
    from adactflow.activations.piecewise import Piecewise as Piecewise
    from adactflow.activations.plu import PLU as PLU
    from adactflow.activations.prelu import PReLU as PReLU
    from adactflow.activations.relu_squared import ReLUSquared as ReLUSquared
    from adactflow.activations.saaf import SAAF as SAAF
    from adactflow.activations.simplification import simplify as simplify
    from adactflow.activations.spline import Spline as Spline
    from adactflow.activations.xielu import XIELU as XIELU
    from adactflow.callbacks.conversion import ConvertActivations as ConvertActivations
    from adactflow.callbacks.monitor import ActivationMonitor as ActivationMonitor
    from adactflow.callbacks.state import load_from_checkpoint as load_from_checkpoint
    from adactflow.conversion.convert import convert as convert
    from adactflow.conversion.convert import load_curves as load_curves
    from adactflow.conversion.fusion.selection import fuse as fuse
    from adactflow.conversion.report import conversion_report as conversion_report
    from adactflow.conversion.serialization import save_curves as save_curves
    from adactflow.deploy.export import export as export
    from adactflow.deploy.predictor import load as load
    from adactflow.errors import ConversionWarning as ConversionWarning
    from adactflow.errors import UsageError as UsageError
    from adactflow.estimators.classifier import TableClassifier as TableClassifier
    from adactflow.estimators.regressor import TableRegressor as TableRegressor
    from adactflow.experiments.comparison import compare as compare
    from adactflow.integrations.loading import from_pretrained as from_pretrained
    from adactflow.integrations.remote_code import save_standalone as save_standalone
    from adactflow.ops.elementwise.decorator import compile_elementwise as compile_elementwise
    from adactflow.plotting.curves import plot as plot
    from adactflow.run.fitting import fit as fit
    from adactflow.run.scoring import evaluate as evaluate
    from adactflow.tasks.classifier import Classifier as Classifier
    from adactflow.tasks.language_model import LanguageModel as LanguageModel
    from adactflow.tasks.regressor import Regressor as Regressor

__version__ = "0.10.0"

# Each public name, and the module that defines it.
_MODULES = {
    "APL": "activations.apl",
    "ActivationMonitor": "callbacks.monitor",
    "AdAct": "activations.adact",
    "Classifier": "tasks.classifier",
    "ConversionWarning": "errors",
    "ConvertActivations": "callbacks.conversion",
    "LanguageModel": "tasks.language_model",
    "Maxout": "activations.maxout",
    "PLU": "activations.plu",
    "PReLU": "activations.prelu",
    "Piecewise": "activations.piecewise",
    "ReLUSquared": "activations.relu_squared",
    "Regressor": "tasks.regressor",
    "SAAF": "activations.saaf",
    "Spline": "activations.spline",
    "TableClassifier": "estimators.classifier",
    "TableRegressor": "estimators.regressor",
    "UsageError": "errors",
    "XIELU": "activations.xielu",
    "calibrate": "activations.calibration",
    "compare": "experiments.comparison",
    "compile_elementwise": "ops.elementwise.decorator",
    "conversion_report": "conversion.report",
    "convert": "conversion.convert",
    "curve_parameters": "activations.parameters",
    "evaluate": "run.scoring",
    "export": "deploy.export",
    "fit": "run.fitting",
    "from_pretrained": "integrations.loading",
    "fuse": "conversion.fusion.selection",
    "load": "deploy.predictor",
    "load_curves": "conversion.convert",
    "load_from_checkpoint": "callbacks.state",
    "parameter_groups": "activations.parameters",
    "plot": "plotting.curves",
    "refine": "activations.adact",
    "save_curves": "conversion.serialization",
    "save_standalone": "integrations.remote_code",
    "simplify": "activations.simplification",
}
__all__ = list(_MODULES)

install_finder()


def __getattr__(name: str) -> object:
    """Import on first use, so that commands such as `adactflow plugins` do not wait for torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


install_import_hooks()  # last, since an integration may use the names above
