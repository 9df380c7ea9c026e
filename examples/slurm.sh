#!/bin/bash
# Trains through as many SLURM jobs as it takes. After the run folder comes what torchrun is to start:
#
#   sbatch examples/slurm.sh /shared/runs/mine my_script.py
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

run=${1:?Name the run folder, then the script or "-m stoker train ...".}
shift

saved_steps() {
    stoker status "$run" --json 2>/dev/null | grep -o '"saved_steps": [0-9]*' | tr -dc 0-9 | grep . || echo 0
}

# SIGUSR1 comes ten minutes before the time limit. srun and torchrun pass it on, and the ranks save.
trap 'kill -USR1 "$step"' USR1
# SIGTERM comes when the job is cancelled or preempted. The ranks get their own, and need time to save.
trap 'ended=yes' TERM
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=480

before=$(saved_steps)
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --kill-on-bad-exit=0 --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:$((20000 + SLURM_JOB_ID % 10000))" --rdzv-id "$SLURM_JOB_ID" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done # a signal interrupts the wait
wait "$step" && exit 0

# torchrun gives a pause and a crash the same exit code. Either is worth another job only if this one got
# further, so a fault that repeats ends the series.
after=$(saved_steps)
if [ -z "$ended" ] && [ "$after" -gt "$before" ]; then
    echo "$run has come from step $before to step $after. Requeueing."
    scontrol requeue "$SLURM_JOB_ID"
else
    echo "$run is unfinished at step $after, and this job does not requeue itself."
    exit 1
fi
