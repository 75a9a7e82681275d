# Save this as .github/workflows/speed.yml. docs/ci-gate.md explains it.
name: Training speed
on: pull_request
permissions:
  contents: read
concurrency:
  group: speed-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest # for timings on a GPU, name your own runner
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # HEAD merges the pull request into its base, which is HEAD^1
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        env:
          SOURCE: ${{ vars.WINDTUNNEL_SOURCE }} # git+URL@COMMIT of your copy of Windtunnel
        run: pip install -r requirements.txt "$SOURCE"
      - name: Compare with the base
        run: >-
          windtunnel compare --revisions HEAD^1 HEAD --name base --name change
          --minimize 'val loss (\S+)' --tolerance 2%
          -S measure.budget_minutes=20 --timeout 600
          --fail-on slower,lost
          'python train.py'
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: windtunnel-report
          path: results/
