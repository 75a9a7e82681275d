"""A loader's forked worker must leave its parent's garbage alone: freeing a CUDA object there aborts it."""

import subprocess
import sys

import pytest

PROGRAM = """
import gc, os, torch
{prepare}

class Garbage:
    def __init__(self):
        self.cycle, self.parent = self, os.getpid()
        if torch.cuda.is_available():
            self.event = torch.cuda.Event()
            self.event.record()

    def __del__(self):
        if os.getpid() != self.parent:
            os._exit(1)

gc.disable()
Garbage()
print(len(list(torch.utils.data.DataLoader([0, 1], num_workers=1, worker_init_fn=lambda _: gc.collect()))))
"""
USERS = {
    "classifier": "import windtunnel.workloads.classifier.data.loading.feeds",
    "script": "from windtunnel.workloads.script.injected import switches; switches.install({'amp': 'bf16'})",
}


@pytest.mark.slow
@pytest.mark.parametrize("user", USERS)
def test_a_worker_does_not_collect_its_parents_garbage(user):
    program = PROGRAM.format(prepare=USERS[user])
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert run.stdout == "2\n", run.stderr
