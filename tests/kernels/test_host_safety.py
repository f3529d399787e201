"""The host's settings do not reach the kernels, and the kernels do not reach the host."""

import gc
import multiprocessing
import threading
import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from layerdiff.kernels import Batch, UnreadableTensor, available_kernels, fingerprint
from layerdiff.kernels.cpu import native
from tests.kernels.reference import assert_rows, finish, summarize
from tests.support.torch_settings import setting


class RefusesOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        raise AssertionError(f"the host's mode saw {func}")


HOST_SETTINGS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "coarse matmul": lambda: setting(torch.set_float32_matmul_precision, "medium", "highest"),
    "default dtype": lambda: setting(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "default device": lambda: torch.device("meta"),
    "inference": torch.inference_mode,
    "dispatch mode": RefusesOperators,
}


@pytest.mark.parametrize("name", HOST_SETTINGS)
def test_host_settings_change_nothing(kernel, name):
    tensor = torch.randn(2, 1100, requires_grad=True) * 2
    strided = tensor[:, ::2]

    def record():
        batch = Batch()
        batch.add(tensor, 1100), batch.add(strided, 550), batch.add_logits(tensor, 1100)
        return [part.tobytes() for part in finish(batch)], fingerprint(tensor)

    expected, random_state = record(), torch.get_rng_state()
    with HOST_SETTINGS[name]():
        assert record() == expected
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_tensor_is_read_at_once_and_not_kept(kernel):
    tensor = torch.randn(3, 100)
    original, alive = tensor.numpy().copy(), weakref.ref(tensor)
    batch = Batch()
    batch.add(tensor, 100)
    assert (tensor.numpy() == original).all()
    tensor.zero_()
    del tensor
    if alive():
        gc.collect()
    assert alive() is None
    assert_rows(finish(batch)[0], original)


def test_the_host_can_still_resize_what_was_read(kernel):
    tensor, batch = torch.randn(64, 2000), Batch()
    batch.add(tensor, 2000), batch.add_logits(tensor, 2000), batch.find_repeat(tensor, 2000)
    fingerprint(tensor)
    assert tensor.resize_(128, 2000).shape == (128, 2000)


def freed_view():
    view = torch.ones(4, 4096)[2:]
    view.untyped_storage().resize_(0)
    return view


UNREADABLE = {
    "meta": lambda: torch.ones(8, 4, device="meta")[2:],
    "sparse": lambda: torch.eye(4).to_sparse(),
    "mkldnn": lambda: torch.eye(4).to_mkldnn(),
    "jagged": lambda: torch.nested.nested_tensor([torch.ones(2, 4)], layout=torch.jagged),
    "fake": lambda: FakeTensorMode().from_tensor(torch.eye(4)),
    "functional": lambda: torch._to_functional_tensor(torch.eye(4)),
    "freed": freed_view,
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_tensors_without_values_are_refused_and_take_no_rows(kernel, name):
    batch, tensor = Batch(), UNREADABLE[name]()
    for read in (batch.add, batch.add_logits, lambda tensor, _: fingerprint(tensor)):
        try:
            read(tensor, 4)
        except UnreadableTensor:
            continue
        raise AssertionError("it was read")  # pytest would crash printing a freed tensor
    assert batch.add(torch.ones(4), 4) == 0


def test_tensors_inside_vmap_are_refused(kernel):
    with pytest.raises(UnreadableTensor):
        torch.vmap(lambda row: Batch().add(row, 4))(torch.ones(3, 4))


def test_a_subclass_is_read_without_running_its_code(kernel):
    class Touchy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            raise AssertionError(func)

    values = torch.randn(2, 40)
    assert_rows(summarize(values.as_subclass(Touchy), 40), values.numpy())


@pytest.mark.parametrize("columns", [(5, 0, 5), (0, 0, 0), (4, 2, 2), (4, -1, 2), (4, 0, 5)])
def test_columns_outside_the_tensor_are_an_error(kernel, columns):
    with pytest.raises(ValueError, match="12 values have no columns"):
        Batch().add_columns(torch.ones(3, 4), *columns)


def test_threads_may_share_a_native_batch(extension):
    batch, inputs, firsts = Batch(), [torch.randn(300, 400) for _ in range(4)], [[], [], [], []]

    def add(index):
        firsts[index] += [batch.add(inputs[index], 400) for _ in range(10)]

    threads = [threading.Thread(target=add, args=(index,)) for index in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    rows, _ = finish(batch)
    for tensor, places in zip(inputs, firsts, strict=True):
        assert {rows[first : first + 300].tobytes() for first in places} == {
            summarize(tensor, 400).tobytes()
        }


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_does_not_hang_in_the_thread_pool(extension):
    tensor = torch.randn(500, 500)
    with setting(torch.set_num_threads, 2, torch.get_num_threads()):
        summarize(tensor, 500)
        child = multiprocessing.get_context("fork").Process(target=summarize, args=(tensor, 500))
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_without_the_extension_torch_operators_do_the_work(monkeypatch):
    monkeypatch.setattr(native, "extension", None)
    monkeypatch.setattr(native, "is_ready", native.is_ready.__wrapped__)
    tensor = torch.randn(2, 50)
    assert_rows(summarize(tensor, 50), tensor.numpy())
    assert not any(name.startswith("native") for name in available_kernels())
