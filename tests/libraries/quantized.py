"""Tiny models, quantized by the real libraries."""

import copy

import torch
import transformers

from tests.libraries.onnx_files import quietly
from tests.support import tiny_models as tiny

IDS = torch.cat([tiny.ids(24), tiny.ids(24, seed=1)])
run = torch.no_grad()(lambda model: model(IDS))


def with_outliers(dtype=torch.float32):
    """Trained models have a few large channels, which make each token's step coarse."""
    model = tiny.llama(num_hidden_layers=2, hidden_size=128, intermediate_size=256)
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data[:2] = 20
        layer.mlp.up_proj.weight.data[:, :2] /= 20
        layer.mlp.gate_proj.weight.data[:, :2] /= 20
    return model.to(dtype)


def torchao(model, name, *arguments):
    with quietly():
        from torchao import quantization

        model = copy.deepcopy(model)
        if arguments:
            arguments = arguments[0], quantization.PerGroup(arguments[1])
        quantization.quantize_(model.model, getattr(quantization, f"{name}Config")(*arguments))
    return model


def quanto(model, weights, freeze=True):
    with quietly():
        from optimum import quanto

        model = copy.deepcopy(model)
        quanto.quantize(model.model, weights=weights)
        if freeze:
            quanto.freeze(model)
    return model


def compressed(model, preset, folder, spoil=lambda model: None):
    """A checkpoint that compressed-tensors wrote, as transformers loads it."""
    with quietly():
        from compressed_tensors import ModelCompressor
        from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

        model, peaks = copy.deepcopy(model), {}
        hooks = [
            m.register_forward_pre_hook(lambda m, args: peaks.update({m: args[0].abs().max()}))
            for m in model.modules()
            if isinstance(m, torch.nn.Linear)
        ]
        with torch.no_grad():
            model(tiny.ids(64, seed=9))  # other text, to calibrate on
        for hook in hooks:
            hook.remove()
        config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
        apply_quantization_config(model, config)
        for module in (m for m in peaks if hasattr(m, "quantization_scheme")):
            _calibrate(module, peaks[module])
        spoil(model)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(folder)
        compressor.update_config(folder)
        return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def _calibrate(module, peak):
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, weight = module.quantization_scheme, module.weight.data
    groups = weight.view(*module.weight_scale.shape, -1)
    ranges = {"weight": (groups.amin(-1), groups.amax(-1), scheme.weights)}
    if scheme.input_activations and not scheme.input_activations.dynamic:
        ranges["input"] = -peak[None], peak[None], scheme.input_activations
    for name, arguments in ranges.items():
        for part, value in zip(("scale", "zero_point"), calculate_qparams(*arguments), strict=True):
            if hasattr(module, f"{name}_{part}"):
                getattr(module, f"{name}_{part}").data.copy_(value)


def smoothed(model):
    """With SmoothQuant's gains moved from each MLP's norm into the layers that read it."""
    model = copy.deepcopy(model)
    for layer in model.model.layers:
        gains = layer.post_attention_layernorm.weight.data.sqrt() * (1 + torch.rand(128))
        layer.post_attention_layernorm.weight.data /= gains
        layer.mlp.up_proj.weight.data *= gains
        layer.mlp.gate_proj.weight.data *= gains
    return model
