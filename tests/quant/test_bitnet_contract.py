"""What every fused op promises, held against the ternary Linear. Its weight is transposed here, as a Conv1D's is."""

import pytest

from gpuopt.quant.bitnet.function import bit_linear
from tests.ops.cases import Case
from tests.ops.test_compile import (  # noqa: F401
    test_cuda_graph_replay,
    test_opcheck_on_both_ops,
    test_the_op_and_the_direct_way_give_the_same_bits,
)
from tests.ops.test_contract import *  # noqa: F403
from tests.quant.ternary import straight_through


@pytest.fixture
def case():
    return Case(lambda x, w, b: bit_linear(x, w.T, b), lambda x, w, b: straight_through(x, w.T, b), "xwb")
