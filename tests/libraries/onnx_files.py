"""ONNX files from torch's exporters and ONNX Runtime's tools."""

import warnings
from contextlib import contextmanager

import onnx
import torch


class Output(torch.nn.Module):
    """Takes named inputs by position and returns one tensor, as the TorchScript exporter needs."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


@contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tools warn about their own internals
        yield


def export(model, inputs, path, dynamo=False, output="logits"):
    with quietly(), torch.no_grad():
        torch.onnx.export(
            Output(model, list(inputs)).eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=[output],
            dynamo=dynamo,
            verbose=False,
        )
    return path


def quantize(source, path, **options):
    with quietly():
        from onnxruntime.quantization import quantize_dynamic

        model = onnx.load(source)
        del model.graph.value_info[:]  # the quantizer transposes weights, and leaves these stale
        quantize_dynamic(model, path, **options)
    return path


def alter(source, path, module, change):
    """Change the initializers that a module's nodes read. `change(name, array)` gives each anew."""
    model = onnx.load(source)
    read = {name for node in model.graph.node if module in node.name for name in node.input}
    for weight in (each for each in model.graph.initializer if each.name in read):
        array = change(weight.name, onnx.numpy_helper.to_array(weight))
        weight.CopyFrom(onnx.numpy_helper.from_array(array, weight.name))
    onnx.save(model, path)
    return path


def arrays(inputs):
    return {name: value.numpy() for name, value in inputs.items()}
