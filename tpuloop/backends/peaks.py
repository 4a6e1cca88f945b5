"""What chips can do at best: dense 16-bit products, by their makers' data sheets."""

import re

# In TFLOP/s for each device. The first match counts.
_PEAKS = {
    "TPU v4": 275,
    "TPU v5e": 197,
    "TPU v5p": 459,
    "TPU v6e": 918,
    "TPU v7": 2307 / 2,  # a chip is two devices
    "A100": 312,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "L4": 121,
    "T4": 65,
}


def peak_flops(chip: str) -> float | None:
    """None if the chip is not known."""
    found = (peak for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b", chip))
    return next((peak * 1e12 for peak in found), None)
