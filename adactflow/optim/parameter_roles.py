"""Find the parameters of a network's head, and its hidden weight matrices."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from adactflow.activations.parameters import curve_parameters
from adactflow.conversion.serialization import strip_wrapper_names
from adactflow.plugins import protocols

MATRIX_LAYER_TYPES = nn.Linear, _ConvNd, nn.MultiheadAttention, nn.RNNBase


def find_head_parameters(network: nn.Module) -> set[nn.Parameter]:
    """Return those of the head that `network` declares, or else of its last layer with weights."""
    get_output_embeddings: Any = getattr(network, "get_output_embeddings", lambda: None)
    if (head := get_output_embeddings()) is not None:  # as in transformers, where it may be tied
        return set(head.parameters())
    parameters = {strip_wrapper_names(name): p for name, p in network.named_parameters()}
    curves = set(curve_parameters(network))
    layers = {name: name.rpartition(".")[0] for name, p in parameters.items() if p not in curves}
    last_layer = next(reversed(layers.values()), None)
    last_layer_names = [name for name, layer in layers.items() if layer == last_layer]
    return {parameters[name] for name in protocols.get_head_names(network) or last_layer_names}


def find_hidden_matrices(network: nn.Module) -> dict[Tensor, int]:
    """Map the weights of dense and convolutional layers, except the head, to their output axes."""
    excluded = find_head_parameters(network) | set(curve_parameters(network))
    output_axes: dict[Tensor, int] = {}
    for layer in network.modules():
        # GPT-2's Conv1D is a dense layer whose weight has the shape (inputs, outputs).
        is_conv1d = any(base.__name__ == "Conv1D" for base in type(layer).__mro__)
        if is_conv1d or isinstance(layer, MATRIX_LAYER_TYPES):
            for name, parameter in layer.named_parameters(recurse=False):
                if "weight" in name and parameter.ndim > 1:
                    output_axes[parameter] = int(is_conv1d)
        elif isinstance(layer, nn.Embedding):
            excluded.update(layer.parameters())
    return {weight: axis for weight, axis in output_axes.items() if weight not in excluded}
