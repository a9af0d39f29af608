"""Fourier analysis of the embeddings of the numbers modulo p, which often lie on circles."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.analysis.probes import TOP_K


def find_circle(embeddings: NDArray[np.floating]) -> dict[str, Any]:
    """Find the strongest circle in embeddings [p, width], and project the numbers onto its plane.

    If the numbers 0 to p - 1 go round a circle k times, all of its variance is at frequency k.
    """
    centred = embeddings - embeddings.mean(0)
    power = np.square(np.abs(np.fft.rfft(centred, axis=0))).sum(1)[1:]
    # Keep only the top principal components: at full width, even noise has a circle in some plane.
    components = np.linalg.svd(centred, full_matrices=False).Vh[:TOP_K]
    reduced = centred @ components.T
    spectrum = np.fft.rfft(reduced, axis=0)
    frequency = int(np.linalg.norm(spectrum, axis=1).argmax())
    plane = np.linalg.qr(np.stack([spectrum[frequency].real, spectrum[frequency].imag], 1)).Q
    points = reduced @ plane
    radii = np.linalg.norm(points, axis=1)
    return {
        "share_of_top_frequencies": float(np.sort(power)[-TOP_K:].sum() / power.sum()),
        "frequency": frequency,
        "radius_spread": float(radii.std() / radii.mean()),  # 0 on a circle, 0.52 for noise
        "points": (points / radii.mean()).tolist(),
    }
