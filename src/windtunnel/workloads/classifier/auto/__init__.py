"""Chooses among the fused kernels, torch.compile and cuDNN's autotuning by measurement, where they are `auto`.

`search` decides what to measure and what wins, `attempts` launches and remembers each measurement, and `choose` puts
the answers into a plan. `wording` says what was found.
"""
