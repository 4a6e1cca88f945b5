"""Notice a TPU with nothing installed. As a script, prints the extra that this machine needs."""

from pathlib import Path

_GOOGLE = "0x1ae0"
_GENERATIONS = {"0x0027": "v2 or v3", "0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e"}
_GENERATIONS |= {"0x006f": "v6e", "0x0076": "v7"}
# Of each device, as on Google's TPU pages. A v7 chip is two devices.
MEMORY_GIB = {"TPU v4": 32, "TPU v5e": 16, "TPU v5p": 95, "TPU v6e": 32, "TPU v7": 96}


def generations() -> list[str]:
    """One for each of this host's chips, by its PCI id."""
    found = []
    for folder in Path("/sys/bus/pci/devices").glob("*"):
        if (folder / "vendor").read_text().strip() == _GOOGLE:
            found.append(_GENERATIONS.get((folder / "device").read_text().strip(), ""))
    return [name for name in found if name]


if __name__ == "__main__":
    print("tpu" if generations() else "xla")
