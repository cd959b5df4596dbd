"""Recording a function once, and replaying it."""

import gc
import weakref

import pytest
import torch

from gpuopt.runtime import plan
from gpuopt.runtime.device import Device
from gpuopt.runtime.memory import as_matrix, empty
from gpuopt.runtime.recording import compute, recording
from tests.oracle import assert_same, layouts

GPU = Device(90, 2)


def add(a, b, out):
    torch.add(a, b, out=out)


def chain(recorded, seen=None):
    """(x + x) + x + ..., with each sum in a temporary of its own."""

    def note(a, b, out):
        add(a, b, out)
        if seen is not None:
            seen.append((weakref.ref(out.untyped_storage()), sum(ref() is not None for ref, _ in seen)))

    @plan.planned
    def run(device, count, tensors):
        recorded.append(count)
        total = x = as_matrix(tensors["x"])
        for _ in range(count):
            total, before = empty(x, x.shape, x.dtype), total
            compute(note, before, x, total)
        return {"total": total, "unwritten": empty(x, (0, 3), torch.int8)}

    return run


def test_each_layout_is_recorded_once_and_replayed_on_new_values():
    run = chain(recorded := [])
    for _ in range(2):
        x = torch.randn(6, 8).round()
        for other in (x, *layouts(x), x.view(2, 3, 8).transpose(0, 1), x[:1].expand(6, 8)):
            found = run(GPU, 3, {"x": other})
            assert_same(found, {"total": 4 * other.reshape(6, 8), "unwritten": torch.empty(0, 3, dtype=torch.int8)})
    assert len(recorded) == 6  # a misaligned x is copied, and is then like the first


def test_options_and_dtypes_have_plans_of_their_own():
    run = chain([])
    for count, dtype in ((1, torch.float32), (2, torch.float32), (2, torch.bfloat16)):
        assert_same(
            run(GPU, count, {"x": torch.ones(2, 4, dtype=dtype)})["total"], torch.full((2, 4), count + 1, dtype=dtype)
        )


def test_a_large_temporary_lives_only_while_it_is_used():
    gc.disable()
    try:
        chain([], seen := [])(GPU, 6, {"x": torch.ones(1024, 512)})
    finally:
        gc.enable()
    assert [alive for _, alive in seen] == [0, 1, 1, 1, 1, 1]


def test_small_temporaries_share_an_allocation(monkeypatch):
    sizes, allocate = [], plan.Plan._allocate
    monkeypatch.setattr(
        plan.Plan, "_allocate", lambda self, shape, *rest: sizes.append(shape) or allocate(self, shape, *rest)
    )
    chain([])(GPU, 6, {"x": torch.ones(3, 5)})
    assert sizes == [(0, 3), (5 * 512,), (3, 5)]


def test_the_plans_are_bounded_and_hold_no_tensor():
    run, x = chain([]), torch.ones(plan.PLANS_KEPT + 9, 4)
    for length in range(len(x)):
        run(GPU, 1, {"x": x[:length]})
    watched = weakref.ref(x.untyped_storage())
    del x
    assert run.plans.cache_info().currsize == plan.PLANS_KEPT and watched() is None


def test_work_that_cannot_be_recorded_raises_and_ends_the_recording():
    with pytest.raises(AttributeError, match="add_"):
        plan.planned(lambda device, _, tensors: {"x": tensors["x"].add_(1)})(GPU, None, {"x": torch.ones(4)})
    assert recording.steps is None


def test_a_tensor_whose_memory_was_freed_is_refused():
    x = torch.ones(2, 4)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"shape \[2, 4\] that has been freed"):
        chain([])(GPU, 1, {"x": x})
