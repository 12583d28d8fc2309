"""A plain comparison of two float32 results that should be the same. An engine's is in `checks`."""

from __future__ import annotations

import numpy as np

from pipeline.runtime.manifest import Arrays


def difference(got: Arrays, wanted: Arrays, limit: float) -> str | None:
    """Describe the first output that is off by more than a share of its size."""
    if list(got) != list(wanted):
        return f"the outputs are {', '.join(got)}, and not {', '.join(wanted)}"
    for name, want in wanted.items():
        if got[name].shape != want.shape:
            return f"'{name}' has the shape {list(got[name].shape)}, and not {list(want.shape)}"
        own, exact = (np.nan_to_num(a.astype(np.float64), posinf=1e30, neginf=-1e30) for a in (got[name], want))
        if (error := np.linalg.norm(own - exact) / max(float(np.linalg.norm(exact)), 1e-6)) > limit:
            return f"'{name}' has an error of {error:.2g}"
    return None
