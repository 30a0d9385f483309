"""Ranks and trials that need not import a framework, which is most of what a toy's would do.

A command forks its spares before it has imported Twinstep, and `ProcessSpec.start` then hands
each a spec instead of starting an interpreter. Any further process is started as usual.
"""

import json
import os
import signal
import subprocess
import sys
import traceback


class Spare:
    """Stands in for a `Popen`."""

    def __init__(self, earlier):
        reading, self._writing = os.pipe()
        self.pid, self.returncode = os.fork(), None
        if not self.pid:
            for each in (self, *earlier):
                os.close(each._writing)
            _serve(reading)
        os.close(reading)

    def start(self, spec, env, stdout):
        task = spec.command()[-2:], {**os.environ, **(env or {})}, stdout == subprocess.DEVNULL
        with os.fdopen(self._writing, "w") as pipe:
            json.dump(task, pipe)
        return self

    def poll(self, flags=os.WNOHANG):
        if self.returncode is None and (ended := os.waitpid(self.pid, flags))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self):
        return self.poll(0)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve(reading):
    try:
        os.setsid()
        held = signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP
        signal.pthread_sigmask(signal.SIG_BLOCK, held)
        with os.fdopen(reading) as pipe:
            text = pipe.read()
        if text:
            (code, spec), env, silent = json.loads(text)
            os.environ.update(env)
            if threads := env.get("OMP_NUM_THREADS"):
                sys.modules["torch"].set_num_threads(int(threads))
            if silent:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            sys.argv = ["-c", spec]
            exec(code, {})
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def keep(count):
    spares = []
    for _ in range(count):
        spares.append(Spare(spares))

    from twinstep.launch.process import ProcessSpec

    def start(spec, env=None, inherit=(), reads_input=False, stdout=None, usual=ProcessSpec.start):
        if spares:
            return spares.pop().start(spec, env, stdout)
        return usual(spec, env, inherit, reads_input, stdout=stdout)

    ProcessSpec.start = start
