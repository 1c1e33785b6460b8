"""Muon, and the second-order optimizers, which take a model and then `step(inputs, targets)`."""

from adactflow.optim.adact_paper.conjugate import CG, SCG
from adactflow.optim.adact_paper.levenberg_marquardt import LM
from adactflow.optim.adact_paper.output_weights import OWO
from adactflow.optim.adact_paper.unit_factors import AdActAlgorithm, UnitMOLF, molf
from adactflow.optim.anneal.optimizer import Anneal
from adactflow.optim.base import FullBatch, SecondOrder
from adactflow.optim.minibatch import OLF, LayerMOLF
from adactflow.optim.muon import Muon

__all__ = [
    "CG",
    "LM",
    "OLF",
    "OWO",
    "SCG",
    "AdActAlgorithm",
    "Anneal",
    "FullBatch",
    "LayerMOLF",
    "Muon",
    "SecondOrder",
    "UnitMOLF",
    "molf",
]
