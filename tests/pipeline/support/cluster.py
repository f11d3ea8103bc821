"""A real one-node Slurm, in a network namespace of its own."""

import contextlib
import os
import shutil
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from pipeline.support.sandbox import wait_until

CLIENTS = ("sbatch", "scancel", "scontrol", "sinfo", "squeue")
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
# A requeued job waits this many seconds.
AuthInfo=cred_expire=5
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName=node NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:2
PartitionName=main Nodes=node Default=YES PriorityTier=1
PartitionName=urgent Nodes=node PriorityTier=2
"""


@dataclass(frozen=True)
class Cluster:
    bin: Path

    def __call__(self, client, *words):
        return subprocess.run([self.bin / client, *words], capture_output=True, text=True).stdout.strip()

    def jobs(self, *filters):
        return self("squeue", "--noheader", "--array", "--format=%i", *filters).split()

    def drain(self):
        wait_until(lambda: not self.jobs())


@contextlib.contextmanager
def running_cluster(folder):
    if absent := [name for name in ("slurmctld", "slurmd", "ip", *CLIENTS) if not shutil.which(name)]:
        pytest.skip(f"needs Slurm and iproute2; there is no {absent[0]}")
    if subprocess.call(["unshare", "--net", "true"]):
        pytest.skip("needs the right to make a network namespace")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=socket.gethostname(), folder=folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero Flags=nvidia_gpu_env\n")
    (folder / "spool").mkdir()
    environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
    with contextlib.ExitStack() as stack:

        def start(*words):
            log = stack.enter_context((folder / "daemons.log").open("a"))
            daemon = stack.enter_context(subprocess.Popen(words, env=environment, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            return daemon.pid

        # Slurm resolves no address, not even 127.0.0.1, on a machine that has no other.
        network = "ip link set lo up && ip address add 127.0.0.2/8 dev lo"
        controller = start("unshare", "--net", "sh", "-c", f"{network} && exec slurmctld -D")
        wait_until((folder / "slurmctld.pid").exists)
        enter = ["nsenter", f"--net=/proc/{controller}/ns/net"]
        start(*enter, "slurmd", "-D", "-N", "node")
        cluster = Cluster(folder / "bin")
        cluster.bin.mkdir()
        for client in CLIENTS:
            call = f"SLURM_CONF={folder}/slurm.conf exec {' '.join(enter)} {shutil.which(client)}"
            (cluster.bin / client).write_text(f'#!/bin/sh\n{call} "$@"\n')
            (cluster.bin / client).chmod(0o755)
        wait_until(lambda: cluster("sinfo", "--noheader", "--format=%t") == "idle")
        yield cluster
