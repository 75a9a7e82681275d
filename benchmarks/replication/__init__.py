"""The parts of benchmarks/published.py.

`catalog` loads the published studies, `work` says which trials one still needs, `costs` how long they take, and
`measuring` runs them. `kept` is the data in docs/published/, and `verdicts` picks each claim's finding from it.
`page` writes docs/published.md, with the findings from `advice`, their context from `remarks`, and the table of open
claims from `untested`.
"""
