"""Read and write checkpoints, and build the network that a checkpoint or a config describes."""

from adactflow.checkpoints.format import FORMAT_VERSION as FORMAT_VERSION
from adactflow.checkpoints.format import METADATA_KEY as METADATA_KEY
from adactflow.checkpoints.format import Checkpoint as Checkpoint
from adactflow.checkpoints.format import CheckpointMetadata as CheckpointMetadata
from adactflow.checkpoints.format import StoredData as StoredData
from adactflow.checkpoints.format import StoredRun as StoredRun
from adactflow.checkpoints.format import has_metadata as has_metadata
from adactflow.checkpoints.format import read_checkpoint as read_checkpoint
from adactflow.checkpoints.format import write_checkpoint as write_checkpoint
from adactflow.checkpoints.format import write_run_record as write_run_record
from adactflow.checkpoints.model_config import ModelConfig as ModelConfig
from adactflow.checkpoints.network import build_network as build_network
