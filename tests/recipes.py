"""Check the recipes in examples/ with their tools' own parsers, offline: `make recipes`."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
os.environ["SKYPILOT_DISABLE_USAGE_COLLECTION"] = "1"

import jsonschema  # noqa: E402
import yaml  # noqa: E402


def check_skypilot(text):
    """By its schemas alone: building a Task would look up the cloud's catalog and the bucket."""
    from sky.utils import schemas

    task = yaml.safe_load(text)
    jsonschema.validate(task, schemas.get_task_schema())
    jsonschema.validate(task["resources"], schemas.get_resources_schema())
    # The schema lets in any key here, for plugins.
    kinds = schemas.get_resources_schema()["properties"]["job_recovery"]["anyOf"]
    known = {key for kind in kinds for key in kind.get("properties", {})}
    assert task["resources"]["job_recovery"].keys() <= known
    for mount in task["file_mounts"].values():
        jsonschema.validate(mount, schemas.get_storage_schema())


def check_jobset(text):
    def strict(schema):
        """Kubernetes refuses a field that it does not know."""
        if isinstance(schema, dict):
            schema = {key: strict(value) for key, value in schema.items()}
            if schema.get("type") == "object" and "properties" in schema:
                schema.setdefault("additionalProperties", False)
        return schema

    (version,) = yaml.safe_load(Path(sys.argv[1]).read_bytes())["spec"]["versions"]
    recipe = yaml.safe_load(text)
    assert recipe["apiVersion"] == f"jobset.x-k8s.io/{version['name']}"
    jsonschema.validate(recipe, strict(version["schema"]["openAPIV3Schema"]))


def check_slurm(text):
    """sbatch reads all options before it looks for its controller, at a port where none listens."""
    with tempfile.TemporaryDirectory() as folder, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        settings = Path(folder, "slurm.conf")
        settings.write_text(
            f"ClusterName=test\nSlurmctldHost=localhost\nSlurmctldPort={unused.getsockname()[1]}\n"
            "MessageTimeout=1\nSelectType=select/cons_tres\nGresTypes=gpu\n"
        )
        env = {**os.environ, "SLURM_CONF": str(settings)}
        result = subprocess.run(
            ["sbatch", "--test-only"],
            input=text,
            env=env,
            capture_output=True,
            text=True,
            timeout=60,
        )
    assert "Unable to contact slurm controller" in result.stderr, result.stderr


def accepts(check, text):
    try:
        check(text)
    except (AssertionError, jsonschema.ValidationError):
        return False
    return True


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Give JobSet's definition: make recipes ARGS=path/to/jobset.x-k8s.io_jobsets.yaml")
    for name, check, word in [
        ("skypilot.yaml", check_skypilot, "recover_on_exit_codes"),
        ("jobset.yaml", check_jobset, "onExitCodes"),
        ("slurm.sh", check_slurm, "--requeue"),
    ]:
        text = (EXAMPLES / name).read_text()
        check(text)
        assert not accepts(check, text.replace(word, f"{word}x")), f"a typo in {name} passes too"
        print(f"{name} is valid.")
