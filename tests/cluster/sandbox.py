"""Test hosts: namespaces with no link to the machine's network, which die with the test."""

import contextlib
import os
import subprocess
import sys
import threading
import time

import psutil
import support

# The first process of the pid namespace. It ends when the test closes its stdin or dies, and the
# kernel then kills everything inside. /run and /dev/shm are private, so nothing is left in them.
_INIT = """
mount -t tmpfs none /run && mount -t tmpfs none /dev/shm && mkdir /run/netns || exit
ip link set lo up && echo up && read -r _
"""
_FETCH = """
import contextlib, sys, urllib.request as web
with contextlib.suppress(OSError):
    print(web.build_opener(web.ProxyHandler({})).open(sys.argv[1]).read().decode())
"""
_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]


class Sandbox:
    def __init__(self, init, folder):
        self.folder = folder
        self._enter = ["nsenter", f"--target={init}", "--net", "--uts", "--pid", "--mount"]
        self._enter += [f"--wd={folder}"]
        self.env = {name: None for name in os.environ if name.startswith(("SLURM", "SBATCH"))}
        self.started = []
        self.closed = threading.Event()

    def wait_for(self, condition):
        """Polls slowly, as a look may cost a process."""
        deadline = time.monotonic() + 240
        while not (result := condition()):
            assert not self.closed.wait(0.5) and time.monotonic() < deadline, "timed out"
        return result

    def fetch(self, url, through=()):
        """The page, or nothing while its server does not answer."""
        return self.call(*through, sys.executable, "-S", "-c", _FETCH, url)

    def call(self, *command, **env):
        command = [*self._enter, "timeout", "60", *command]
        return support.call(command, self.folder, **self.env | env).stdout.strip()

    def start(self, *command, log, **env):
        with open(self.folder / log, "ab") as output:
            process = subprocess.Popen(
                [*self._enter, *map(str, command)],
                env=support.environment(**self.env | env),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.started.append(process)
        return process


@contextlib.contextmanager
def sandbox(folder):
    for program in ("unshare", "nsenter", "ip"):
        support.need(program)
    if os.geteuid():
        support.lacking("making network namespaces needs root")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*_UNSHARE, "bash", "-c", _INIT], text=True, **pipes) as holder:
        if holder.stdout.readline() != "up\n":
            support.lacking(f"cannot make namespaces here: {holder.stderr.read().strip()}")
        [init] = psutil.Process(holder.pid).children()
        box = Sandbox(init.pid, folder)
        try:
            yield box
        finally:
            box.closed.set()
            holder.stdin.close()
            for process in box.started:
                process.wait()
