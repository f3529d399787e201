"""No hook reads a value back from a device. Meta tensors have none, so any such read raises."""

import pytest
import torch

from layerdiff.kernels import streams, torch_summarizer
from layerdiff.kernels.gpu import triton_trial
from layerdiff.kernels.gpu.triton_summarizer import TritonSummarizer
from layerdiff.kernels.torch_summarizer import TorchSummarizer
from layerdiff_core.rows import ROW, TOP

META = torch.device("meta")


@pytest.fixture
def downloads(monkeypatch):
    started = []
    for module in (torch_summarizer, triton_trial):
        monkeypatch.setattr(module, "Download", lambda words, stream: started.append(words))
    return started


def test_meta_tensors_do_catch_a_read():
    with pytest.raises((TypeError, RuntimeError), match="meta"):
        torch.ones(2, 64, device=META).sum().item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64, torch.int64])
def test_a_pass_of_torch_operators_reads_nothing_and_makes_one_copy(downloads, dtype):
    summarizer = TorchSummarizer(None)
    small, large = (torch.ones(count, 1001, dtype=dtype, device=META) for count in (2, 3000))
    summarizer.add(small, 1001, 0, 1001, 0)
    summarizer.add(large, 1001, 5, 805, 2)
    summarizer.add_logits(small, 1001, 0)
    assert not downloads
    summarizer.seal()
    assert [words.nbytes for words in downloads] == [3002 * ROW.itemsize + 2 * TOP.itemsize]


def test_a_fused_pass_reads_nothing_and_makes_one_copy(downloads, monkeypatch):
    class Recorded:
        trusted = True

        def launch(self, tensor, results, first, columns, picks):
            assert (first + len(tensor)) * ROW.itemsize <= results.nbytes
            launches.append(first)

    launches = []
    monkeypatch.setitem(triton_trial.KERNELS, (META, torch.float32), Recorded())
    summarizer, first = TritonSummarizer(META, None), 0
    for count in (20_000, 5, 20_000, 40_000):
        summarizer.add(torch.ones(count, 8, device=META), 8, 0, 8, first)
        first += count
    summarizer.seal()
    assert launches == [0, 20_000, 0, 0]
    assert [words.nbytes for words in downloads] == [first * ROW.itemsize]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_the_trial_makes_its_probe_on_the_device(dtype):
    assert triton_trial.sample_rows(META, dtype).is_meta


def test_only_the_result_of_a_download_waits():
    class Stream:
        def record_event(self, event):
            log.append("record")
            return self

        def synchronize(self):
            log.append("wait")

    log = []
    download = streams.Download(torch.arange(3, dtype=torch.int32), Stream())
    assert log == ["record"]
    assert download.result().tolist() == [0, 1, 2]
    assert log == ["record", "wait"]
