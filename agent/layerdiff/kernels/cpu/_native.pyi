import torch

def configure(
    tensor_type: type,
    parameter_type: type,
    dtype_codes: dict[torch.dtype, int],
    dlpack_exchange_api: object,
    parallel_for_address: int,
    /,
) -> bool:
    """Say what tensors are. Returns whether the exchange API will be used."""

def instruction_sets() -> list[str]:
    """Those that this processor runs, best first. The best is in use at the start."""

def use_instruction_set(name: str, /) -> None: ...
def summarize_pieces(tensor: torch.Tensor, piece: int, /) -> bytearray | None:
    """A `ROW` for each piece of the flattened tensor, hashed as parts of one row."""

class Walker:
    """The half of `capture.trace.native_tape.NativeTape` that has `enter` and `exit`."""

class Results:
    """`add` and `add_logits` return the first index, or -1 for a tensor that they cannot read."""

    def add(
        self, tensor: torch.Tensor, width: int, start: int = ..., stop: int = ..., /
    ) -> int: ...
    def add_logits(self, tensor: torch.Tensor, width: int, /) -> int: ...
    def reserve_rows(self, count: int, /) -> int:
        """Leave room that the caller fills after `take`."""

    def reserve_top(self, count: int, /) -> int: ...
    def take(self) -> tuple[bytearray, bytearray]: ...
