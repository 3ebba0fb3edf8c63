#!/usr/bin/env bash
# Runs a command beside a Slurm of one node, in a network namespace of its own. It needs root, and
# Debian's slurmctld, slurmd, slurm-client, munge and iproute2. `make slurm-check` uses it.
set -euo pipefail
if [ -z "${IN_NAMESPACE:-}" ]; then
  IN_NAMESPACE=1 exec unshare --net "$0" "$@"
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, name look-ups fail

home=$(mktemp -d)
chmod 755 "$home"
export SLURM_CONF=$home/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=check
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$home/munge.socket,cred_expire=10
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES
CONF

mungekey --keyfile "$home/munge.key"
munged --foreground --force --key-file "$home/munge.key" --socket "$home/munge.socket" \
  --pid-file "$home/munge.pid" --seed-file "$home/munge.seed" 2>"$home/munged.log" &
trap 'scancel --partition=all || true; sleep 3; kill $(jobs -p); wait; rm -rf "$home"' EXIT
sleep 1
slurmctld -D 2>"$home/slurmctld.log" &
slurmd -D 2>"$home/slurmd.log" &
for _ in $(seq 30); do
  [ "$(sinfo --noheader --format=%t)" = idle ] && { "$@"; exit; }
  sleep 1
done
tail "$home"/*.log
exit 1
