#!/usr/bin/env bash
# Trains on two processes under real launchers: experiments/slurm.sh through a signal and a requeue, and then mpirun.
# It needs root and Debian's slurm-wlm, openmpi-bin and iproute2. All runs in a network namespace with only loopback.
set -euo pipefail
[ "${1:-}" = inside ] || exec unshare --net --pid --fork --mount-proc --kill-child "$0" inside
cd "$(dirname "$0")/.."
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Without a second address, the C library resolves no name.
work="$(mktemp -d)"
trap '[ $? -eq 0 ] || tail -c 2000 "$work"/*.log; rm -rf "$work"' EXIT
export SLURM_CONF="$work/slurm.conf" JAX_PLATFORMS=cpu JAX_DISABLE_MOST_OPTIMIZATIONS=1
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
SlurmUser=root
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation=$work
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
GresTypes=gpu
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=24 RealMemory=8000 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES
END
for gpu in 0 1 2 3 4 5 6 7; do touch "$work/gpu$gpu"; done
echo "Name=gpu File=$work/gpu[0-7]" >"$work/gres.conf"
slurmctld -D >"$work/slurmctld.log" 2>&1 &
slurmd -D >"$work/slurmd.log" 2>&1 &

within() {
  local deadline=$((SECONDS + $1))
  until eval "$2"; do
    [ "$SECONDS" -lt "$deadline" ] || { echo "error: timed out on: $2" >&2 && exit 1; }
    sleep 0.1
  done
}
training=(experiments/stage1_bidirectional.py --config=experiments/configs/stage1.py:tiny --config.data=synthetic
  --config.steps=30 --config.log_every=1 --config.validate_every=0)

within 60 'sinfo --noheader --format=%t 2>/dev/null | grep -q idle'
job=$(sbatch --parsable --nodes=1 --ntasks-per-node=2 --output="$work/job.log" experiments/slurm.sh \
  "${training[@]}" --workdir="$work/slurm")
within 600 '[ -s "$work/slurm/metrics.jsonl" ]'
scancel --signal=TERM "$job" # This reaches the tasks and not the batch script, as that of --signal does.
within 600 'grep -q "is finished" "$work/job.log"'
grep -a -o -E "Training on .*|saved step [0-9]+|Going on from .*" "$work/job.log" | uniq
grep -q "Going on from checkpoint" "$work/job.log"
scontrol show job "$job" | grep -o "Restarts=1"
echo "Slurm has finished a run."

mpirun --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -np 2 .venv/bin/python "${training[@]}" \
  --workdir="$work/mpi" >"$work/mpirun.log" 2>&1
grep -a -o "Training on 2 x .*" "$work/mpirun.log"
test -f "$work/mpi/model/bundle.json"
echo "mpirun has finished a run."
