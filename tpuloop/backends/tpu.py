"""Notice a TPU with nothing installed. As a script, prints the extra that this machine needs."""

from pathlib import Path

_GOOGLE = "0x1ae0"
_TPU_PCI_IDS = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def chips() -> int:
    return sum(
        (folder / "vendor").read_text().strip() == _GOOGLE
        and (folder / "device").read_text().strip() in _TPU_PCI_IDS
        for folder in Path("/sys/bus/pci/devices").glob("*")
    )


def extra() -> str:
    return "tpu" if chips() else "xla"


if __name__ == "__main__":
    print(extra())
