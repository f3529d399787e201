"""References for llama.cpp: a GGUF file as a checkpoint, or its quantized weights in another."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from layerdiff.engines.llama_cpp.model_file import ModelFile
from layerdiff.engines.llama_cpp.wiring import bits_per_value
from layerdiff.tools.replay.checkpoint import ALL_ROWS, Checkpoint
from layerdiff.tools.replay.quantized import Scheme, Shape
from layerdiff.tools.replay.recording import ReplayError
from layerdiff_core.errors import first_line

_FIX = "Name the checkpoint that it was converted from with --model."
# A format of b bits a value errs by about 2 × 2⁻ᵇ, and by 4.6 × 2⁻ᵇ in a block with one outlier.
_USUAL_ERROR, _LARGEST_ERROR = 2.5, 6.0
_LEAST_GAIN_ERROR, _SMALLEST_STEP = 0.003, 2.0**-17  # scales are float16
_ROWS_AT_ONCE = 1024


class GgufParameters:
    """A file's tensors under the names, and in the shapes, of transformers' parameters."""

    def __init__(self, path: Path) -> None:
        try:
            self.file = file = ModelFile(path)
        except (OSError, ValueError, LookupError) as error:
            raise ReplayError(f"Cannot read {path} as a GGUF file: {error}.") from error
        self.parts = {file.paths.weight(name): [name] for name in file.tensors}
        for gate in [name for name in self.parts if name.endswith(".experts.gate_proj")]:
            block = gate.removesuffix("gate_proj")
            halves = self.parts.pop(gate) + self.parts.pop(f"{block}up_proj")
            self.parts[f"{block}gate_up_proj"] = halves
        # GPT-2 keeps its matrices transposed.
        is_gpt2 = file.architecture == "gpt2"
        self.transposed = {n for n in self.parts if is_gpt2 and ".c_" in n and n.endswith("weight")}

    def shape(self, name: str) -> Shape:
        first, *others = map(self.file.shape, self.parts[name])
        shape = (first[0], 2 * first[1], first[2]) if others else first
        return shape[::-1] if name in self.transposed else shape

    def read(self, name: str, rows: slice) -> Tensor:
        if name in self.transposed:
            return torch.tensor(self.file.read(self.parts[name][0]).T[rows])
        parts = [self.file.read(each, rows) for each in self.parts[name]]
        return torch.from_numpy(np.concatenate(parts, min(1, parts[0].ndim - 1)))


class GgufCheckpoint(Checkpoint):
    """With the file's own settings and weights as the reference, only the engine is judged."""

    def __init__(self, source: str) -> None:
        path = Path(source).expanduser().absolute()
        self._parameters = GgufParameters(path)
        self.source, self.revision, self.scheme = str(path), None, Scheme({})
        self.config = self._completed(self.load(transformers.AutoConfig, "model"))

    def load(self, loader: Any, what: str) -> Any:
        path = Path(self.source)
        try:
            return loader.from_pretrained(path.parent, gguf_file=path.name, trust_remote_code=False)
        except (OSError, ValueError, LookupError, ImportError) as error:
            raise ReplayError(
                f"transformers cannot read the {what} of {path}: {first_line(error)} {_FIX}"
            ) from error

    @cached_property
    def files(self) -> list[Path]:
        return self._parameters.file.files

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: self._parameters.shape(name) for name in self._parameters.parts}

    def is_quantized(self, name: str) -> bool:
        return False

    def has_rows(self, name: str) -> bool:
        return True

    def read(self, name: str, dtype: torch.dtype, rows: slice = ALL_ROWS) -> Tensor:
        return self._parameters.read(name, rows).to(dtype)

    def _completed(self, config: Any) -> Any:
        """Add what transformers leaves out when it reads the file."""
        file = self._parameters.file
        if file.setting("rope.scaling.type") not in (None, "none") or any(
            name.startswith("rope_factors") for name in file.tensors
        ):
            raise ReplayError(
                f"transformers does not read the rotary scaling of {self.source}. {_FIX}"
            )
        if file.paths.root == "MixtralForCausalLM":
            known = config.to_dict()
            known = {key: known[key] for key in known.keys() - {"model_type", "architectures"}}
            config = transformers.MixtralConfig(
                **known,
                num_local_experts=file.setting("expert_count"),
                num_experts_per_tok=file.setting("expert_used_count"),
            )
        if "rope_freqs.weight" in file.tensors:  # Llama 3 divides each frequency by a factor
            factors = file.read("rope_freqs.weight").tolist()
            config.rope_parameters = config.rope_parameters | {
                "rope_type": "longrope",
                "short_factor": factors,
                "long_factor": factors,
                "factor": 1.0,
                "attention_factor": 1.0,
                "original_max_position_embeddings": config.max_position_embeddings,
            }
        if any(name.endswith("attn_q.bias") for name in file.tensors):
            config.attention_bias = True
        if size := file.setting("attention.key_length"):
            config.head_dim = size
        config.tie_word_embeddings = "output.weight" not in file.tensors
        return config


class Requantized:
    """Rounds a checkpoint's weights as a quantized file did, where that is all the file did.

    A row that the file holds wrongly keeps the checkpoint's values, so its module gets the blame.
    """

    def __init__(self, path: Path) -> None:
        self._parameters = parameters = GgufParameters(path)
        file = parameters.file
        self._bits = {
            name: min(bits_per_value(file.tensors[each].tensor_type.name) for each in parts)
            for name, parts in parameters.parts.items()
            if any(map(file.is_quantized, parts))
        }

    def __repr__(self) -> str:
        """It keys a replay that was interrupted."""
        return repr([(str(path), path.stat().st_mtime_ns) for path in self._parameters.file.files])

    def __bool__(self) -> bool:
        return bool(self._bits)

    def __call__(self, name: str, original: Tensor, rows: slice) -> Tensor:
        head, table = map(
            self._parameters.file.paths.weight, ("output.weight", "token_embd.weight")
        )
        name = table if name == head and head not in self._parameters.parts else name
        # The same parameter has another prefix in a model with a head than in one without.
        spellings = (name, f"model.{name}", name.partition(".")[2])
        if (own := next((each for each in spellings if each in self._bits), None)) is None:
            return original
        served, step = self._parameters.read(own, rows), 2.0 ** -self._bits[own]
        if served.shape != original.shape:
            return original
        ours, theirs = (each.reshape(-1, each.shape[-1]) for each in (served, original))
        products = energy = 0.0
        for piece, exact in zip(
            ours.split(_ROWS_AT_ONCE), theirs.split(_ROWS_AT_ONCE), strict=True
        ):
            exact = exact.float()
            squares = exact.square().sum(1)
            limit = (_LARGEST_ERROR * step) ** 2 * squares + piece.shape[1] * _SMALLEST_STEP**2
            is_wrong = ~((piece - exact).square().sum(1) <= limit)  # NaN is wrong too
            piece[is_wrong] = exact[is_wrong]
            products += float((piece * exact).sum())
            energy += float(squares.sum())
        # Rounding barely changes a matrix's gain. Wrong scales do, though each row may be close.
        tolerance = max(2 * (_USUAL_ERROR * step) ** 2, _LEAST_GAIN_ERROR)
        keeps_gain = abs(products - energy) <= tolerance * energy
        return served.to(original.dtype) if keeps_gain else original
