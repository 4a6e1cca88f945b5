# A managed job on a Spot TPU, which SkyPilot makes again after each preemption. Put your bucket in
# the three places, and run this in a folder with config.yaml and tpuloop's wheel:
#
#   sky jobs launch skypilot.yaml
#
# It passes SkyPilot's schema, and has not run in a cloud.
name: tpuloop
workdir: .
resources:
  accelerators: tpu-v6e-8
  accelerator_args: {runtime_version: v2-alpha-tpuv6e}
  use_spot: true
  job_recovery:
    max_restarts_on_errors: 0  # a bug would only fail again
    recover_on_exit_codes: [129, 134, 135, 137, 138, 139, 140, 143, 175]  # but not Ctrl-C's 130
file_mounts:
  /bucket: {source: "gs://my-bucket", mode: MOUNT}  # only for the count below
setup: |
  uv venv --allow-existing --python 3.12 ~/env
  uv pip install --python ~/env "$(ls tpuloop-*.whl)[torchtpu,gcs]"
run: |
  # SkyPilot bounds neither preemptions nor the statuses above, so count the launches.
  echo >> "/bucket/$SKYPILOT_TASK_ID.launches" || exit 1
  if [ "$(wc -l < "/bucket/$SKYPILOT_TASK_ID.launches")" -gt 100 ]; then
    echo "Giving up after 100 launches." >&2
    exit 1
  fi
  exec ~/env/bin/python -m tpuloop.train config.yaml run_dir=gs://my-bucket/run \
    parallel.processes=auto train.compile=auto train.compile_cache=gs://my-bucket/compiled
