name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    name: Tests, except those on the real data
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7.0.1
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7.0.0
        with:
          # The last is the default one.
          python-version: |
            3.14
            3.11
      # .ci/run gets some servers from conda-forge.
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
        env:
          # A runner is sure of 14 GB. With CUDA's libraries, the installs alone take 11.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
          PIP_NO_CACHE_DIR: "1"
          # That data is not in the repository: see benchmarks/README.md#real-data.
          PYTEST_OPTIONS: -m "not real_data"

  cuda-image:
    name: Build the CUDA image (there is no GPU to run it on)
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7.0.1
        with:
          persist-credentials: false
      - run: docker build --target cuda .

  compose:
    name: Build the CPU and fit images, and run the demo
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7.0.1
        with:
          persist-credentials: false
      - name: Make room for torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: docker compose up --wait
      - name: The service answers traffic and feedback
        run: >-
          docker compose run --rm traffic /models/demo/test.npz --url http://laplace-serve:8000
          --clean-seconds 20 --drift-seconds 20
      - name: Grafana shows the dashboard and the scraped counts, with no login
        run: |
          curl -fsS 'localhost:3000/api/search?type=dash-db' | jq -e 'length > 0'
          source=$(curl -fsS localhost:3000/api/frontend/settings |
            jq -er '.datasources[] | select(.type == "prometheus") | .uid')
          curl -fsS "localhost:3000/api/datasources/proxy/uid/$source/api/v1/query" \
            --data-urlencode 'query=sum(laplace_serve_predictions_total) > 0' |
            jq -e '.data.result | length == 1'
      - if: failure()
        run: docker compose logs --tail 200
