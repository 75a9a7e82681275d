"""The script that torchrun runs for each rank. Its arguments are the job's folder, and `cuda` or `cpu`.

It starts CUDA's driver in a thread, and meanwhile imports `worker`, which does the rank's work.
"""

import sys
import threading
from pathlib import Path

from windtunnel.launch.start import importing, start_driver

if __name__ == "__main__":
    folder, device = sys.argv[1:]
    if device == "cuda":
        threading.Thread(target=start_driver).start()
    with importing():
        from windtunnel.workloads.classifier.training.worker import main

    main(Path(folder))
