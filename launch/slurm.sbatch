#!/usr/bin/env bash
# With preftune's environment active: sbatch slurm.sbatch mode=dpo data=hh model=llama parallel=fsdp
#SBATCH --job-name=preftune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@300
# --mem=0 takes all of a node's memory, as rank 0 holds the whole model there to load and save it.
# --open-mode=append keeps the output from before a requeue.
set -euo pipefail

PATH="$PWD/.venv/bin:$PATH"  # a .venv in this folder need not be active
first_node="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"
export first_node
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280  # how long the launcher lets the ranks save

# A pre-empted job is requeued with its id, and so goes on in its folder. After the time limit,
# submit again with run_dir=outputs/slurm-ID added.
# The inner script is quoted so that each node reads its own SLURM_NODEID. From Slurm 22.05 on, srun may
# not inherit the job's --cpus-per-task, and all of a node's ranks would then share one core.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c '
  exec accelerate launch --multi_gpu --same_network --mixed_precision no --dynamo_backend no \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$first_node" --main_process_port 29500 \
    "$(command -v preftune)" "run_dir=outputs/slurm-$SLURM_JOB_ID" "$@"
' preftune "$@"
