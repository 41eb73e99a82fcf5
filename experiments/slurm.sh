#!/bin/bash
# Runs a training script under Slurm, with a task for each GPU. Submit it from the clone:
#
#     sbatch experiments/slurm.sh experiments/stage4_distill.py --config=... --workdir=...
#
# Options of sbatch before this file's name replace those below.
#SBATCH --nodes=8 --ntasks-per-node=8 --gpus-per-node=8
#SBATCH --cpus-per-task=12 --mem=0 --time=4:00:00
#SBATCH --signal=TERM@600 --requeue --open-mode=append

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" .venv/bin/python "$@"
status=$?
# Ten minutes before its time is up, the run is sent SIGTERM, saves and exits with 143. Slurm would leave it at that.
[ "$status" -ne 143 ] || scontrol requeue "$SLURM_JOB_ID"
exit "$status"
