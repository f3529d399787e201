"""Records unmodified llama.cpp programs. It needs no torch.

A preloaded library (csrc/) summarizes rows inside the program. The process that started the program
reads them from shared memory, names tokens and modules, and writes the run.
"""

from pathlib import Path

LIBRARY = Path(__file__).with_name("libtap.so")
# The converters of these architectures interleave the two halves of each head in q and k, for
# ggml's rotary kernel. Their rows and weights are put back into the checkpoint's order.
INTERLEAVED = ["llama", "llama-embed", "arcee", "granite", "granitemoe", "minicpm", "olmo"]
INTERLEAVED += ["mistral3", "smollm3"]
