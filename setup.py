import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
INIT = (HERE / "tpuloop/__init__.py").read_text(encoding="utf-8")
(VERSION,) = re.findall(r'^__version__ = "(.+?)"', INIT, re.MULTILINE)

HAS_XLA_WHEEL = (
    "sys_platform == 'linux' and platform_machine == 'x86_64' and python_version < '3.14'"
)
XLA_TORCH = ["torch==2.9.0", "torchvision==0.24.0"]

setup(
    name="tpuloop",
    version=VERSION,
    description="A PyTorch training loop for TPUs that resumes bit for bit after any kill",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["tpuloop*"]),
    package_data={
        "tpuloop": ["py.typed"],
        "tpuloop.cli": ["starter/*.yaml", "starter/*.py", "starter/chat/*"],
    },
    entry_points={"console_scripts": ["tpuloop = tpuloop.cli:main"]},
    install_requires=[
        "torch>=2.8",
        "numpy>=1.26",
        "pyyaml>=6",
        "safetensors>=0.4",
        "fsspec>=2024.12",
        "pydantic>=2.7",
        "tqdm>=4.66",
        "xxhash>=3",
        "cloudpickle>=3",
        "filelock",
    ],
    extras_require={
        "xla": [f"{pin}; {HAS_XLA_WHEEL}" for pin in [*XLA_TORCH, "torch_xla==2.9.0"]],
        # These two are for a bare TPU VM, and exclude each other. Colab and Kaggle need neither.
        # torch_xla's own `tpu` extra pins libtpu 0.0.21, which has no wheel for Python 3.13.
        "tpu": [*XLA_TORCH, "torch_xla==2.9.0", "libtpu>=0.0.21,<0.0.22", "tpu-info"],
        "torchtpu": ["torch==2.14.1", "torch_tpu>=0.2,<0.3"],
        "hf": ["transformers>=5.21", "peft>=0.21", "ijson>=3.5", "pyarrow"],
        "examples": ["scikit-learn", "tpuloop[hf]"],
        "tensorboard": ["tensorboard"],
        "wandb": ["wandb>=0.19"],
        "plot": ["matplotlib>=3.7"],
        "gcs": ["gcsfs>=2024.12"],
        "s3": ["s3fs>=2024.12"],
        "test": [
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "hypothesis",
            "psutil",
            "scikit-learn",
        ],
        "dev": [
            "tpuloop[test,examples,gcs,s3,tensorboard,wandb,plot]",
            "ruff>=0.17,<0.18",
            "mypy>=2.5,<2.6",
            "types-PyYAML",
            "types-tqdm",
            "moto[server]",
            "gcp-storage-emulator",
            "nbclient",
            "ipykernel",
            "accelerate",
            "datasets",
            "lightning",
            "torchdata",
            "torchmetrics",
        ],
    },
)
