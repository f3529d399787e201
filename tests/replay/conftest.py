import pytest
import torch
import transformers

from layerdiff import Recorder
from layerdiff.recorder.private_run import private_variables
from layerdiff.tools.replay.checkpoint import Checkpoint
from layerdiff.tools.replay.plan import Sequence
from layerdiff.tools.replay.reference import Options, Reference
from layerdiff_analysis.comparison import Comparison
from layerdiff_analysis.read.source import HeldRun
from layerdiff_core.format import spool

SMALL = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}


class Lab:
    """Checkpoints, and runs of them, in one folder."""

    def __init__(self, folder):
        self.folder, self.runs = folder, 0

    def save(self, model_type, **settings):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **SMALL | settings)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        model.save_pretrained(self.folder / model_type, max_shard_size="100KB")
        return model, self.folder / model_type

    def sequences(self, *lengths):
        draw = torch.Generator().manual_seed(1)
        rows = (torch.randint(3, 384, (length,), generator=draw) for length in lengths)
        return [Sequence(tuple(row.tolist()), 0) for row in rows]

    def reference(self, folder, **options):
        return Reference(Checkpoint(str(folder)), "", Options(**options))

    def streamed(self, reference, sequences):
        store = self._store()
        variables = private_variables(store, "streamed")
        for planned in reference.rounds(sequences):
            reference.record(planned, variables)
        return HeldRun(path.read_bytes() for path in spool.spooled_frames(store))

    def loaded(self, model, sequences):
        store = self._store()
        with Recorder(dir=store, run="loaded").recording(model), torch.no_grad():
            for sequence in sequences:
                model(torch.tensor([sequence.ids]), use_cache=False)
        return HeldRun(path.read_bytes() for path in spool.spooled_frames(store))

    def compare(self, baseline, candidate, noise=None):
        comparison = Comparison(baseline, candidate, noise)
        list(comparison.advance())
        return comparison.report()

    def _store(self):
        self.runs += 1
        return self.folder / f"store-{self.runs}"


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)
