"""The parts of benchmarks/published.py.

`catalog` loads the published studies, `work` says which trials one still needs, `costs` how long they take, and
`measuring` runs them. `kept` is the data in docs/published/, from which `advice` and `page` write docs/published.md.
"""
