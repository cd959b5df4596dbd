"""The three tiers that test bodies run in: the references, the kernels in Triton's interpreter, and a GPU."""

import gc
import os
import tempfile

import pytest
import torch

# Triton reads this when a kernel is defined, so it is set before anything imports gpuopt.
INTERPRETING = not torch.cuda.is_available()
if INTERPRETING:
    os.environ["TRITON_INTERPRET"] = "1"
    # The few small loops do not repay a pool of processes that import torch.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# A cached graph could hide a change to an op.
_compile_cache = tempfile.TemporaryDirectory(prefix="gpuopt-inductor-")
os.environ["TORCHINDUCTOR_CACHE_DIR"] = _compile_cache.name
# Or Inductor spends longer trying each of the CPU's vector instruction sets than compiling the tests' few loops.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ.setdefault("TRITON_CACHE_DIR", os.path.expanduser("~/.triton/cache"))

from gpuopt.quant import cast, matmul  # noqa: E402
from gpuopt.quant.head import backward as head  # noqa: E402
from gpuopt.quant.linear import passes  # noqa: E402
from gpuopt.runtime import compat  # noqa: E402
from gpuopt.runtime import device as devices  # noqa: E402
from tests import interpreter  # noqa: E402

if INTERPRETING and compat.HAS_TRITON:
    interpreter.correct_low_precision()
    interpreter.skip_idle_work()
    interpreter.remember_types()
    interpreter.remember_promotions()


def _poisoned(shape, strides, dtype, allocate=compat.empty_on_gpu):
    """This allocator skips the filling that deterministic mode asks of the others."""
    return allocate(shape, strides, dtype).fill_(float("nan") if dtype.is_floating_point else ~0)


compat.empty_on_gpu = _poisoned

GPU = pytest.mark.gpu
TIERS = ["reference", "interpreter", pytest.param("gpu", marks=GPU)]
# Ampere has no FP8 type, so its kernels round in software. Any card can run those.
AMPERE_TIERS = ["interpreter-ampere", pytest.param("gpu-ampere", marks=GPU)]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Deal the slow tests to the heads of the workers' equal shares. Idle workers steal from the tails."""
    workers = getattr(config, "workerinput", {}).get("workercount", 1)
    slow, rest = ([item for item in items if bool(item.get_closest_marker("slow")) == kind] for kind in (True, False))
    for worker in range(workers):
        head = -(-worker * len(items) // workers)
        rest[head:head] = slow[worker::workers]
    items[:] = rest


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that torch and transformers made on import
    if INTERPRETING:  # where garbage holds no GPU memory
        gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded_and_poisoned():
    """Seed each test, and fill every fresh buffer with NaN or 0xFF so that an unwritten element shows."""
    torch.manual_seed(0)
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)
    torch.compiler.reset()


def _enter(tier, monkeypatch):
    if tier == "reference":
        return torch.device("cpu")
    on_gpu = tier.startswith("gpu")
    if not on_gpu and not (INTERPRETING and compat.HAS_TRITON):
        pytest.skip("the interpreter needs Triton, and runs where there is no GPU")
    where = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    if tier != "gpu":
        capability = {"ampere": 80, "blackwell": 100}.get(tier.partition("-")[2], 90)
        monkeypatch.setitem(devices._known, where, devices.Device(capability, sms=2))
    return where


@pytest.fixture(params=TIERS)
def device(request, monkeypatch):
    return _enter(request.param, monkeypatch)


@pytest.fixture(params=TIERS + AMPERE_TIERS)
def any_device(request, monkeypatch):
    """Every tier, for tests of arithmetic."""
    return _enter(request.param, monkeypatch)


@pytest.fixture(params=TIERS[1:] + AMPERE_TIERS)
def kernel_device(request, monkeypatch):
    return _enter(request.param, monkeypatch)


@pytest.fixture(params=[TIERS[0], TIERS[2]])
def real_device(request, monkeypatch):
    """The tiers that users run, for tests that are too large for the interpreter or do not depend on the kernels."""
    return _enter(request.param, monkeypatch)


@pytest.fixture(params=[TIERS[2]])
def cuda(request, monkeypatch):
    return _enter(request.param, monkeypatch)


@pytest.fixture(params=["interpreter-blackwell", pytest.param("gpu-blackwell", marks=GPU)])
def blackwell(request, monkeypatch):
    """Blackwell's kernels. On an older card, Triton emulates their instructions for MX."""
    return _enter(request.param, monkeypatch)


@pytest.fixture(params=["mxfp8-local", "mxfp8-folded", "mxfp8-exact", "mxfp4-folded", "nvfp4", "fp8-block"])
def recipe(request):
    """A recipe for each way through the casts and the matmuls."""
    return request.param


@pytest.fixture
def process_group(monkeypatch):
    """Of this process alone."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def replanned():
    """For a test that changes how kernels are chosen: no plan comes from another test, or is left for one."""

    def forget():
        for function in (cast._cast, passes.forward, passes.backward, head._cast_gradient, matmul._product):
            function.plans.cache_clear()

    forget()
    yield forget
    forget()


@pytest.fixture
def launches(monkeypatch):
    """Every launch that is made. None is direct."""
    launch = pytest.importorskip("gpuopt.runtime.launch")
    seen, run = [], launch.Launch.run
    monkeypatch.setattr(compat, "direct_stream", lambda gpu: None)
    monkeypatch.setattr(launch.Launch, "run", lambda self, *tensors: seen.append(self) or run(self, *tensors))
    return seen


@pytest.fixture
def steps(monkeypatch, replanned):
    """The casts and the functions that the Linear's passes ask for. On a GPU, only the first of each plan shows."""
    seen, run = [], passes.run_steps
    monkeypatch.setattr(passes, "run_steps", lambda device, steps: seen.extend(steps) or run(device, steps))
    return seen
