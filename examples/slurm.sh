#!/bin/bash
# A job that saves before its time limit, and queues itself again. run_dir must be on a file system
# that all nodes share, or in a bucket:
#
#   sbatch slurm.sh config.yaml
#
# It passes sbatch's parser, and has not run on a cluster.
#SBATCH --job-name=tpuloop
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

if [ "${SLURM_RESTART_COUNT:-0}" -gt 100 ]; then
  echo "Giving up after 100 restarts." >&2
  exit 1
fi
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=29500 WORLD_SIZE=$SLURM_NTASKS

# srun gives the highest status of the nodes. `exec` lets the signal reach tpuloop.
srun bash -c 'RANK=$SLURM_PROCID exec python -m tpuloop.train "$@"' - \
  "$1" parallel.processes=auto "${@:2}"
status=$?
if [ "$status" -ge 128 ] && [ "$status" -ne 130 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
