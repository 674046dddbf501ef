import subprocess
import sys

from tests.helpers import ROOT

SCRIPT = """
import sys
sys.modules["flax.nnx"] = None  # importing it now fails, as it does on some versions of JAX

import flax.linen as nn, numpy as np, luxpy as lux
from luxpy.interop import FlaxLayer, to_flax

model = FlaxLayer(nn.Dense(4), np.ones((1, 3)))
print(model(np.ones((2, 3)), *lux.setup(0, model))[0].shape, type(to_flax(lux.Dense(3, 2))).__name__)
"""


def test_a_linen_module_works_where_nnx_cannot_be_imported():
    result = subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "(2, 4) LuxModule\n", result.stderr
