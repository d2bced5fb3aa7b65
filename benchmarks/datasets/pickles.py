"""Read Python 2's pickles of arrays, and refuse any other class."""

import io
import pickle
from collections import defaultdict
from typing import Any

import numpy as np
from scipy import sparse

ALLOWED = {
    ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],  # private in NumPy 2
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("scipy.sparse.csr", "csr_matrix"): sparse.csr_matrix,
    ("collections", "defaultdict"): defaultdict,
    ("__builtin__", "list"): list,
}


class ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a data set")
        return ALLOWED[module, name]


def unpickle(content: bytes) -> Any:
    return ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
