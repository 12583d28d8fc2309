# Copy to .github/workflows/. On a pull request, it builds the engines with no GPU and shows what has changed. On main,
# it builds and records them, then validates them on a runner with a GPU.
# Your requirements.txt must install trt-pipeline, your framework and your DVC remote's plugin, at fixed versions.
name: engines
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: write
concurrency: engines-${{ github.ref }}
env:
  AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
  AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
  GIT_AUTHOR_NAME: engines workflow
  GIT_AUTHOR_EMAIL: engines@example.com
  GIT_COMMITTER_NAME: engines workflow
  GIT_COMMITTER_EMAIL: engines@example.com

jobs:
  review:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0} # for the base branch, and for gate.baseline
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install -r requirements.txt
      - run: dvc repro --pull
      - run: trt-pipeline diff "origin/$GITHUB_BASE_REF" --md >> "$GITHUB_STEP_SUMMARY"
        if: always()

  build:
    if: github.event_name == 'push'
    runs-on: ubuntu-latest
    outputs:
      commit: ${{ steps.record.outputs.commit }}
    steps:
      - uses: actions/checkout@v4
        with: {fetch-depth: 0}
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install -r requirements.txt
      - run: rm -f reports/summary.md # so that a run which fails early shows no old one
      - run: dvc repro --pull
      - run: cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
        if: always()
      - run: dvc push --run-cache
      - id: record
        run: |
          git add dvc.lock stages reports
          git diff --cached --quiet || git commit --message "Build the engines"
          git push
          echo "commit=$(git rev-parse HEAD)" >> "$GITHUB_OUTPUT"

  validate:
    needs: build
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ needs.build.outputs.commit }}
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install -r requirements.txt
      - run: rm -f reports/summary.md # so that a run which fails early shows no old one
      - run: TRT_PIPELINE_FROZEN=1 dvc repro --pull
      - run: cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
        if: always()
      - run: dvc push --run-cache
      - run: |
          git add dvc.lock stages reports
          git diff --cached --quiet || git commit --message "Validate the engines"
          git push origin "HEAD:$GITHUB_REF_NAME"
