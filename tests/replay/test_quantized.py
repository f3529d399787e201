"""Quantized weights, written by the libraries that define the formats where those run here."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from layerdiff.tools.replay.quantized import Scheme

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def decoded(config, tensors):
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    (weight,) = Scheme(config).weights(shapes, tensors.__getitem__)
    values = weight.decode(lambda name: tensors[name].clone())
    assert values.shape == weight.shape
    return values


def in_float8_blocks(weight, block):
    """DeepSeek's layout. The last blocks may be cut short."""
    scales = torch.rand(*(-(-size // block) for size in weight.shape)) * 0.01 + 0.002
    spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)
    spread = spread[: len(weight), : weight.shape[1]]
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset",
    ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16"],
)
def test_compressed_tensors(preset):
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import initialize_module_for_quantization
    from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme

    torch.manual_seed(0)
    scheme, layer = preset_name_to_scheme(preset, ["Linear"]), torch.nn.Linear(384, 256, bias=False)
    initialize_module_for_quantization(layer, scheme)
    for name, tensor in layer.state_dict().items():
        if name.endswith("global_scale"):
            tensor.fill_(2)
        elif name.endswith("scale"):
            tensor.copy_((torch.randint(4, 12, tensor.shape) / 1024).to(tensor.dtype))
        elif name.endswith("zero_point"):
            is_used = not scheme.weights.symmetric
            tensor.copy_(torch.randint(-3, 4, tensor.shape) * is_used)
    compress_module(layer)
    stored = {f"layer.{name}": tensor.clone() for name, tensor in layer.state_dict().items()}
    decompress_module(layer)
    config = {"quant_method": "compressed-tensors", "config_groups": {"0": scheme.model_dump()}}
    assert layer.weight.float().abs().mean() > 1e-3
    torch.testing.assert_close(decoded(config, stored), layer.weight.float(), rtol=0.01, atol=0)


def test_mxfp4_experts():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 8, 2, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (3, 8, 2), dtype=torch.uint8)
    ours = decoded({"quant_method": "mxfp4"}, {"e.up_blocks": blocks, "e.up_scales": scales})
    assert torch.equal(ours, convert_moe_packed_tensors(blocks, scales).float())


def words(codes, order=range(8)):
    """Eight columns of 4 bits in each int32, in this order from the lowest bits."""
    columns = codes.unflatten(1, (-1, 8))
    return sum(columns[..., at] << 4 * place for place, at in enumerate(order)).to(torch.int32)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_packed_int4(method):
    torch.manual_seed(0)
    codes, zeros = torch.randint(16, (64, 24)), torch.randint(1, 16, (4, 24))  # [in, out]
    scales, groups = torch.rand(4, 24).half(), torch.arange(64) // 16
    if method == "gptq":
        groups = groups[torch.randperm(64)]  # as with desc_act
        stored = {"qweight": words(codes.T).T, "qzeros": words(zeros - 1), "g_idx": groups.int()}
    else:
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        stored = {"qweight": words(codes, order), "qzeros": words(zeros, order)}
    stored = {f"layer.{name}": tensor for name, tensor in (stored | {"scales": scales}).items()}
    ours = decoded({"quant_method": method, "bits": 4, "group_size": 16}, stored)
    assert torch.equal(ours, ((codes - zeros[groups]) * scales[groups].float()).T)


def test_a_float8_mixture_of_experts_as_published(lab):
    import transformers

    settings = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
    _, folder = lab.save("qwen3_moe", **settings)
    exact, stored = {}, {}
    for shard in folder.glob("*.safetensors"):
        exact |= load_file(shard)
    for name, weight in exact.items():
        stored[name] = weight
        if "_proj" in name:
            stored[name], stored[f"{name}_scale_inv"], exact[name] = in_float8_blocks(weight, 32)
    for shard in folder.glob("model*"):
        shard.unlink()
    save_file(exact, folder / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    (folder / "config.json").write_text(json.dumps(config))

    sequences = lab.sequences(40, 20)
    streamed = lab.streamed(lab.reference(folder), sequences)
    report = lab.compare(streamed, lab.loaded(model, sequences))
    assert report.verdict in ("identical", "within_noise"), report.summary
    assert max(layer.rel_l2 or 0 for layer in report.layers) < 1e-4

    # The noise run rounds activations to float8, as an engine does with such a checkpoint.
    noise = lab.streamed(lab.reference(folder, as_served=True), sequences)
    errors = {layer.module: layer.rel_l2 for layer in lab.compare(streamed, noise).layers}
    assert 0.01 < errors["model.layers.0.self_attn.q_proj"] < 0.05
