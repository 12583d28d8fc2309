# Models and engines are set in params.yaml. The only line to edit here is the plan's `deps`.
# A stage lists only its nearest inputs: each output's stamp holds the hashes of what it was made from.
stages:
  # Writes stages/<stage>/<name>.json, which holds all that a stage's result depends on.
  plan:
    cmd: python -m pipeline.stages.plan --params params.yaml
    always_changed: true
    # Add any file outside models/ that a model needs and that DVC produces or tracks.
    deps: [models]
    outs:
      - stages: {persist: true, cache: false}

  save:
    foreach: ${models}
    do:
      cmd: python -m pipeline.stages.save --params params.yaml --planned ${key}
      deps:
        - stages/save/${key}.json
      outs:
        - artifacts/save/${key}

  reference:
    foreach: ${models}
    do:
      cmd: python -m pipeline.stages.reference --params params.yaml --planned ${key}
      deps:
        - stages/reference/${key}.json
        - artifacts/save/${key}
      outs:
        - artifacts/reference/${key}

  export:
    foreach: ${models}
    do:
      cmd: python -m pipeline.stages.export --params params.yaml --planned ${key}
      deps:
        - stages/export/${key}.json
        - artifacts/save/${key}
      outs:
        - artifacts/export/${key}

  simplify:
    foreach: ${models}
    do:
      cmd: python -m pipeline.stages.simplify --params params.yaml --planned ${key}
      deps:
        - stages/simplify/${key}.json
        - artifacts/export/${key}
        - artifacts/reference/${key}
      outs:
        - artifacts/simplify/${key}

  cases:
    foreach: ${engines}
    do:
      cmd: python -m pipeline.stages.cases --params params.yaml --planned ${key}
      deps:
        - stages/cases/${key}.json
        - artifacts/save/${item.model}
      outs:
        - artifacts/cases/${key}

  precision:
    foreach: ${engines}
    do:
      cmd: python -m pipeline.stages.precision --params params.yaml --planned ${key}
      deps:
        - stages/precision/${key}.json
        - artifacts/simplify/${item.model}
        - artifacts/cases/${key}
      outs:
        - artifacts/precision/${key}

  build:
    foreach: ${engines}
    do:
      cmd: python -m pipeline.stages.build --params params.yaml --planned ${key}
      deps:
        - stages/build/${key}.json
        - artifacts/precision/${key}
      outs:
        - artifacts/engines/${key}

  validate:
    foreach: ${engines}
    do:
      cmd: python -m pipeline.stages.validate --params params.yaml --planned ${key}
      deps:
        - stages/validate/${key}.json
        - artifacts/engines/${key}
      outs:
        - artifacts/validate/${key}

  benchmark:
    foreach: ${engines}
    do:
      cmd: python -m pipeline.stages.benchmark --params params.yaml --planned ${key}
      deps:
        - stages/benchmark/${key}.json
        - artifacts/validate/${key}
      outs:
        - artifacts/benchmark/${key}

  report:
    cmd: python -m pipeline.stages.report --params params.yaml --planned
    deps:
      - stages/report/all.json
      - artifacts/validate
      - artifacts/benchmark
    metrics:
      - reports/metrics.json: {cache: false}
    outs:
      - reports/index.html: {cache: false}
      - reports/summary.md: {cache: false}
    plots:
      - reports/plots/error.json: {cache: false, template: bar_horizontal, x: error, y: engine}
      - reports/plots/latency.json: {cache: false, template: bar_horizontal, x: p50_ms, y: engine}

  gate:
    cmd: python -m pipeline.stages.gate --params params.yaml --planned
    deps:
      - stages/gate/all.json
      - reports/metrics.json
    outs:
      - artifacts/gate

  package:
    cmd: python -m pipeline.stages.package --params params.yaml --planned
    deps:
      - stages/package/all.json
      - artifacts/gate
      - reports/metrics.json
    outs:
      - artifacts/package
