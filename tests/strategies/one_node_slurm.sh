#!/bin/sh
# Runs a command as a batch job of two tasks in a SLURM of its own, and signals it once both are waiting.
# Call it in an empty folder, as root in new network, UTS and PID namespaces.
set -eu
ip link set lo up
# SLURM resolves names only for address families that an interface has beyond 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
hostname localhost
mkdir state spool
export SLURM_CONF="$PWD/slurm.conf"
echo "CgroupPlugin=cgroup/v1" > cgroup.conf
cat > slurm.conf <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
AuthInfo=cred_expire=5
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=localhost Default=YES State=UP
END
slurmctld -D > slurmctld.log 2>&1 &
slurmd -D > slurmd.log 2>&1 &

within_minutes() {
    for _ in $(seq 400); do
        if eval "$1"; then return; fi
        sleep 0.5
    done
    tail -n 30 ./*.log
    exit 1
}

within_minutes "sinfo -h 2>&1 | grep -q idle"
job=$(sbatch --parsable --ntasks-per-node=2 --requeue --open-mode=append --output=job.log --wrap "srun $*")
within_minutes "[ -e waiting0 ] && [ -e waiting1 ]"
scancel --signal=USR1 "$job"
within_minutes "scontrol show job $job | grep -q JobState=COMPLETED"
scontrol show job "$job"
cat job.log
