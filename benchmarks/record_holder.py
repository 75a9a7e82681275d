"""Runs a record holder's own script for records.py: once for each line of input, with a line of JSON in reply.

    python record_holder.py sprint94|sprint96 SCRIPT

Its training and its clock are unchanged. The working folder must hold the data, as cifar10/train.pt and test.pt.
"""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

import torch

Script = dict[str, Any]


def hiverge(script: Script) -> Callable[[], object]:
    model = script["CifarNet"]().cuda().to(memory_format=torch.channels_last)
    model.compile(mode="max-autotune")
    script["main"]("warmup", model)
    return lambda: script["main"](1, model)


def airbench96(script: Script) -> Callable[[], object]:
    """In torch.compile's default mode: the script's own, max-autotune, takes over 9 minutes."""
    settings = script["hyp"]
    proxy, first, later = (script["make_net"](settings[name]) for name in ("proxy", "net", "net"))
    proxy[0].bias.requires_grad = later[0].bias.requires_grad = False
    models = [torch.compile(model) for model in (proxy, first, later)]
    return lambda: script["main"](1, settings, *models)


def imported(path: str) -> Script:
    """As a module, which torch 2.11's compiler may import again by name."""
    spec = spec_from_file_location("peer", path)
    if spec is None or spec.loader is None:
        sys.exit(f"{path} is not a Python script.")
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


def main() -> None:
    recipe, path = sys.argv[1:]
    reported: dict[str, Any] = {}
    with redirect_stdout(sys.stderr):
        script = imported(path)
        script["print_training_details"] = lambda values, is_final_entry: reported.update(values)
        run = {"sprint94": hiverge, "sprint96": airbench96}[recipe](script)
    for _ in sys.stdin:
        with redirect_stdout(sys.stderr):
            run()
        seconds = reported.get("time_seconds") or reported["total_time_seconds"]
        print(json.dumps([seconds, reported["tta_val_acc"], reported["val_acc"]]), flush=True)
        reported.clear()


if __name__ == "__main__":
    main()
