# promtool test rules docker/prometheus/rules_test.yml
# "0+200x30" is a counter that gains 200 a minute for 30 minutes.
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: drift fires, holds while the rate is between the bound and the limit, and ends
    interval: 1m
    input_series:
      - &bound
        series: laplace_serve_false_flag_rate_bound{model="m", version="v", instance="a"}
        values: 0.06+0x60
      - &burst
        series: laplace_serve_drift_burst_images{model="m", version="v", instance="a"}
        values: 1+0x60
      - &images
        series: laplace_serve_predictions_total{model="m", version="v", instance="a", traffic="live"}
        values: 0+200x60
      # 5% for ten minutes, 20% for five, 8% for twenty, and 5% again.
      - series: laplace_serve_ood_flags_total{model="m", version="v", instance="a", traffic="live"}
        values: 0+10x10 140+40x4 316+16x19 630+10x24
    alert_rule_test:
      - {alertname: LaplaceServeDrift, eval_time: 10m}
      - alertname: LaplaceServeDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: {model: m, version: v, scope: model, severity: critical}
            exp_annotations:
              summary: 20% of the images for m are flagged as out of distribution.
              runbook: docs/runbook.md#laplaceservedrift
      - {alertname: LaplaceServeSourceDrift, eval_time: 15m}
      - {alertname: LaplaceServeDrift, eval_time: 47m}
    promql_expr_test:
      - expr: sum(count_over_time(ALERTS{alertname="LaplaceServeDrift", alertstate="firing"}[20m30s]))
        eval_time: 35m
        exp_samples: [{value: 21}]

  - name: the rate that holds an alert does not start one, and neither do jobs
    interval: 1m
    input_series:
      - *bound
      - *burst
      - *images
      - series: laplace_serve_ood_flags_total{model="m", version="v", instance="a", traffic="live"}
        values: 0+16x30
      - series: laplace_serve_predictions_total{model="m", version="v", instance="a", traffic="job"}
        values: 0+900x30
      - series: laplace_serve_ood_flags_total{model="m", version="v", instance="a", traffic="job"}
        values: 0+900x30
    promql_expr_test:
      - &never_drift
        expr: count_over_time(ALERTS{alertname=~".*Drift"}[1h])
        eval_time: 30m
        exp_samples: []

  - name: no traffic and a few flagged images are not drift, whatever came before the first scrape
    interval: 1m
    input_series:
      - *bound
      - *burst
      - series: laplace_serve_predictions_total{model="m", version="v", instance="a", traffic="live"}
        values: 5000+0x10 5003+0x19
      - series: laplace_serve_ood_flags_total{model="m", version="v", instance="a", traffic="live"}
        values: 4000+0x10 4003+0x19
      - series: up{instance="a"}
        values: 1+0x30
    promql_expr_test: [*never_drift]

  - name: a restart drops a source and resets the rest, and old flags do not count again
    interval: 1m
    input_series:
      - *bound
      - *burst
      - series: laplace_serve_predictions_total{model="m", version="v", instance="a", traffic="live"}
        values: 9000+200x10 200+200x19
      - series: laplace_serve_ood_flags_total{model="m", version="v", instance="a", traffic="live"}
        values: 8000+10x10 10+10x19
      - series: laplace_serve_predictions_total{model="m", version="v", instance="a", traffic="live", source="gate"}
        values: 5000+0x10 stale
      - series: laplace_serve_ood_flags_total{model="m", version="v", instance="a", traffic="live", source="gate"}
        values: 4000+0x10 stale
      - series: up{instance="a"}
        values: 1+0x30
    promql_expr_test: [*never_drift]

  - name: a new source's one batch fires its own alert, though the model's rate hardly moves
    interval: 1m
    input_series:
      - *bound
      - *burst
      - *images
      - series: laplace_serve_ood_flags_total{model="m", version="v", instance="a", traffic="live"}
        values: 0+10x30
      - series: laplace_serve_predictions_total{model="m", version="v", instance="a", traffic="live", source="gate"}
        values: _x10 20+0x20
      - series: laplace_serve_ood_flags_total{model="m", version="v", instance="a", traffic="live", source="gate"}
        values: _x10 16+0x20
      - series: up{instance="a"}
        values: 1+0x30
    alert_rule_test:
      - {alertname: LaplaceServeDrift, eval_time: 12m}
      - alertname: LaplaceServeSourceDrift
        eval_time: 12m
        exp_alerts:
          - exp_labels: {model: m, version: v, scope: source, source: gate, severity: warning}
            exp_annotations:
              summary: 80% of the images from gate for m are flagged as out of distribution.
              runbook: docs/runbook.md#laplaceservesourcedrift
      - {alertname: LaplaceServeSourceDrift, eval_time: 25m}

  - name: the guard alone starts one alert for each change, with no traffic and on one replica
    interval: 1m
    input_series:
      - {series: 'laplace_serve_guard_state{model="m", version="v", instance="a", source="gate"}', values: 0x4 1x9 0x20}
      - {series: 'laplace_serve_guard_state{model="m", version="v", instance="b", source="gate"}', values: 0x40}
      - {series: 'laplace_serve_guard_state{model="m", version="v", instance="a", source="brief"}', values: 0x8 1 0x30}
      - {series: 'laplace_serve_guard_state{model="m", version="v", instance="a"}', values: 0x24 1x15}
    alert_rule_test:
      - alertname: LaplaceServeSourceDrift
        eval_time: 10m
        exp_alerts:
          - exp_labels: {model: m, version: v, scope: source, source: gate, severity: warning}
            exp_annotations:
              summary: The guard finds that the images from gate for m have changed.
              runbook: docs/runbook.md#laplaceservesourcedrift
      - alertname: LaplaceServeDrift
        eval_time: 30m
        exp_alerts:
          - exp_labels: {model: m, version: v, scope: model, severity: critical}
            exp_annotations:
              summary: The guard finds that the images for m have changed.
              runbook: docs/runbook.md#laplaceservedrift
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing", model="m"})', eval_time: 10m, exp_samples: [{value: 1}]}
      - {expr: 'count(ALERTS{alertstate="firing", model="m"})', eval_time: 22m, exp_samples: []}
      - {expr: 'count(ALERTS{alertstate="firing", model="m"})', eval_time: 30m, exp_samples: [{value: 1}]}

  - name: promoting gate's repair ends gate's alert, and leaves no gap in dock's
    interval: 1m
    input_series:
      - {series: 'laplace_serve_guard_state{model="m", version="v", source="gate"}', values: 1x9 stale}
      - {series: 'laplace_serve_guard_state{model="m", version="v", source="dock"}', values: 1x9 stale}
      - {series: 'laplace_serve_guard_state{model="m", version="w", source="gate"}', values: _x10 0x20}
      - {series: 'laplace_serve_guard_state{model="m", version="w", source="dock"}', values: _x10 1x20}
    promql_expr_test:
      - expr: count_over_time((count by (source) (ALERTS{alertstate="firing", model="m"}))[19m30s:1m])
        eval_time: 25m
        exp_samples: [{labels: '{source="dock"}', value: 20}, {labels: '{source="gate"}', value: 9}]

  - name: the guard and the flags hold one alert between them, until errors over budget replace it
    interval: 1m
    input_series:
      - *bound
      - *burst
      - *images
      - series: laplace_serve_ood_flags_total{model="m", version="v", instance="a", traffic="live"}
        values: 0+10x10 140+40x40
      - {series: 'laplace_serve_guard_state{model="m", version="v", instance="a"}', values: 0x4 1x19 2x20}
      - {series: 'laplace_serve_guard_state{model="n", version="w", instance="a", source="gate"}', values: 0x29 2x10}
    alert_rule_test:
      - {alertname: LaplaceServeErrorsOverBudget, eval_time: 24m}
      - alertname: LaplaceServeErrorsOverBudget
        eval_time: 35m
        exp_alerts:
          - exp_labels: {model: m, version: v, scope: model, severity: critical}
            exp_annotations:
              summary: Labels show more errors than the budget of m allows, so its answers go to review.
              runbook: docs/runbook.md#laplaceserveerrorsoverbudget
          - exp_labels: {model: "n", version: w, scope: source, source: gate, severity: critical}
            exp_annotations:
              summary: Labels show more errors than the budget of n allows on gate, so its answers go to review.
              runbook: docs/runbook.md#laplaceserveerrorsoverbudget
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing", model="m"}[17m30s])
        eval_time: 24m
        exp_samples:
          - labels: '{alertname="LaplaceServeDrift", alertstate="firing", model="m", version="v", scope="model", severity="critical"}'
            value: 18
      - {expr: 'count(ALERTS{alertname=~".*Drift"})', eval_time: 35m, exp_samples: []}

  - name: a changed class mix is told as that, its flags are no drift, and changed images are not it
    interval: 1m
    input_series:
      - *bound
      - *burst
      - *images
      - series: laplace_serve_ood_flags_total{model="m", version="v", instance="a", traffic="live"}
        values: 0+24x30
      - {series: 'laplace_serve_class_mix_allowance{model="m", version="v", instance="a", scope="model"}', values: 0.07x30}
      - {series: 'laplace_serve_class_mix_changed{model="m", version="v", instance="a", scope="model"}', values: 1x30}
      - {series: 'laplace_serve_class_mix_changed{model="n", version="w", instance="a", scope="model"}', values: 1x30}
      - {series: 'laplace_serve_guard_state{model="n", version="w", instance="a", source="gate"}', values: 1x30}
    alert_rule_test:
      - {alertname: LaplaceServeDrift, eval_time: 20m}
      - {alertname: LaplaceServeClassMix, eval_time: 10m}
      - alertname: LaplaceServeClassMix
        eval_time: 20m
        exp_alerts:
          - exp_labels: {model: m, version: v, severity: info}
            exp_annotations:
              summary: The classes that m predicts come in unusual shares.
              runbook: docs/runbook.md#laplaceserveclassmix

  - name: one camera's accuracy falls, then the other's too, and both recover
    interval: 1m
    input_series:
      - *bound
      - *burst
      - &accuracy
        series: laplace_serve_accuracy_estimator_accuracy{model="m", version="v", instance="a"}
        values: 0.9183+0x60
      - &squared_confidence
        series: laplace_serve_accuracy_estimator_squared_confidence{model="m", version="v", instance="a"}
        values: 0.85+0x60
      - &slope
        series: laplace_serve_accuracy_estimator_slope{model="m", version="v", instance="a"}
        values: 0.8+0x60
      - &base_spread
        series: laplace_serve_accuracy_estimator_base_spread{model="m", version="v", instance="a"}
        values: 0.0002+0x60
      - &spread_slope
        series: laplace_serve_accuracy_estimator_spread_slope{model="m", version="v", instance="a"}
        values: 0.01+0x60
      # The mean squared confidence is 0.85, and 0.45 while a camera is spoiled.
      - series: laplace_serve_predictions_total{model="m", version="v", instance="a", traffic="live", source="gate"}
        values: 0+20x60
      - series: laplace_serve_squared_confidence_total{model="m", version="v", instance="a", source="gate"}
        values: 0+17x10 179+9x29 457+17x19
      - series: laplace_serve_predictions_total{model="m", version="v", instance="a", traffic="live", source="dock"}
        values: 0+200x60
      - series: laplace_serve_squared_confidence_total{model="m", version="v", instance="a", source="dock"}
        values: 0+170x25 4340+90x14 5770+170x19
    alert_rule_test:
      - {alertname: LaplaceServeSourceAccuracyDrop, eval_time: 10m}
      - alertname: LaplaceServeSourceAccuracyDrop
        eval_time: 20m
        exp_alerts:
          - exp_labels: {model: m, version: v, scope: source, source: gate, severity: warning}
            exp_annotations:
              summary: The accuracy of m has fallen from 92% to about 60% on gate.
              runbook: docs/runbook.md#laplaceservesourceaccuracydrop
      - {alertname: LaplaceServeAccuracyDrop, eval_time: 25m}
      - alertname: LaplaceServeAccuracyDrop
        eval_time: 35m
        exp_alerts:
          - exp_labels: {model: m, version: v, scope: model, severity: critical}
            exp_annotations:
              summary: The accuracy of m has fallen from 92% to about 60%.
              runbook: docs/runbook.md#laplaceserveaccuracydrop
      - {alertname: LaplaceServeAccuracyDrop, eval_time: 52m}
      - {alertname: LaplaceServeSourceAccuracyDrop, eval_time: 52m}

  - name: a source with a head of its own falls from that head's accuracy
    interval: 1m
    input_series:
      - *burst
      - *accuracy
      - *squared_confidence
      - *slope
      - {series: 'laplace_serve_accuracy_estimator_accuracy{model="m", version="v", head="gate"}', values: 0.7x30}
      - {series: 'laplace_serve_accuracy_estimator_squared_confidence{model="m", version="v", head="gate"}', values: 0.5x30}
      - {series: 'laplace_serve_accuracy_estimator_slope{model="m", version="v", head="gate"}', values: 1x30}
      - {series: 'laplace_serve_predictions_total{model="m", version="v", traffic="live", source="gate"}', values: 0+200x30}
      - {series: 'laplace_serve_squared_confidence_total{model="m", version="v", head="gate", source="gate"}', values: 0+100x15 1540+40x14}
    alert_rule_test:
      - {alertname: LaplaceServeSourceAccuracyDrop, eval_time: 15m}
      - {alertname: LaplaceServeAccuracyDrop, eval_time: 15m}
      - alertname: LaplaceServeSourceAccuracyDrop
        eval_time: 28m
        exp_alerts:
          - exp_labels: {model: m, version: v, scope: source, source: gate, severity: warning}
            exp_annotations:
              summary: The accuracy of m has fallen from 70% to about 40% on gate.
              runbook: docs/runbook.md#laplaceservesourceaccuracydrop

  - name: no accuracy alert for a slight fall, one that chance explains, or too few images
    interval: 1m
    input_series:
      - *bound
      - *burst
      - *accuracy
      - *squared_confidence
      - *slope
      - *base_spread
      - *spread_slope
      - series: laplace_serve_predictions_total{model="m", version="v", instance="a", traffic="live", source="slight"}
        values: 0+10000x30
      - series: laplace_serve_squared_confidence_total{model="m", version="v", instance="a", source="slight"}
        values: 0+7800x30
      - series: laplace_serve_predictions_total{model="m", version="v", instance="a", traffic="live", source="chance"}
        values: 0+6x30
      - series: laplace_serve_squared_confidence_total{model="m", version="v", instance="a", source="chance"}
        values: 0+3.36x30
      - series: laplace_serve_predictions_total{model="m", version="v", instance="a", traffic="live", source="few"}
        values: 0+5x30
      - series: laplace_serve_squared_confidence_total{model="m", version="v", instance="a", source="few"}
        values: 0+0.1x30
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertname=~".*AccuracyDrop"}[1h])
        eval_time: 30m
        exp_samples: []
      # The size of the fall alone would have raised one.
      - expr: count by (source) (scope:laplace_serve_estimated_accuracy:fall5m > 0.1)
        eval_time: 30m
        exp_samples: [{labels: '{source="chance"}', value: 1}]

  - name: every health alert fires on a server in trouble
    interval: 1m
    input_series:
      - {series: 'up{job="laplace-serve", instance="b"}', values: 0+0x20}
      - {series: 'laplace_serve_requests_total{job="j", status="200"}', values: 0+90x20}
      - {series: 'laplace_serve_requests_total{job="j", status="429"}', values: 0+5x20}
      - {series: 'laplace_serve_requests_total{job="j", status="504"}', values: 0+5x20}
      - {series: 'laplace_serve_errors_total{job="j", code="overloaded"}', values: 0+5x20}
      - {series: 'laplace_serve_predictions_total{model="m", traffic="live"}', values: 0+80x20}
      - {series: 'laplace_serve_predictions_total{model="m", traffic="job"}', values: 0+9000x20}
      - {series: 'laplace_serve_image_errors_total{model="m", code="invalid_image"}', values: 0+20x20}
      - {series: 'laplace_serve_stage_duration_seconds_bucket{model="m", stage="total", le="1.0"}', values: 0+60x20}
      - {series: 'laplace_serve_stage_duration_seconds_bucket{model="m", stage="total", le="2.5"}', values: 0+80x20}
      - {series: 'laplace_serve_stage_duration_seconds_bucket{model="m", stage="total", le="+Inf"}', values: 0+80x20}
      - {series: 'laplace_serve_stage_duration_seconds_count{model="m", stage="total"}', values: 0+80x20}
      - {series: 'laplace_serve_queue_images{instance="a"}', values: 900+0x20}
      - {series: 'laplace_serve_queue_limit_images{instance="a"}', values: 1000+0x20}
      - {series: 'laplace_serve_queue_bytes{instance="c"}', values: 900+0x20}
      - {series: 'laplace_serve_queue_limit_bytes{instance="c"}', values: 1000+0x20}
      - {series: 'laplace_serve_model_load_failing{model="m"}', values: 1+0x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="LaplaceServeDown"}', value: 1}
          - {labels: '{alertname="LaplaceServeErrors"}', value: 1}
          - {labels: '{alertname="LaplaceServeImageErrors"}', value: 1}
          - {labels: '{alertname="LaplaceServeSlow"}', value: 1}
          - {labels: '{alertname="LaplaceServeQueueFull"}', value: 2}
          - {labels: '{alertname="LaplaceServeOverloaded"}', value: 1}
          - {labels: '{alertname="LaplaceServeLoadFailing"}', value: 1}

  - name: none fires for brief faults, clients' own mistakes or a small share of trouble
    interval: 1m
    input_series:
      - {series: 'up{job="laplace-serve", instance="b"}', values: 1 0 0 1+0x20}
      - {series: 'up{job="another"}', values: 0+0x20}
      - {series: 'laplace_serve_requests_total{job="j", status="200"}', values: 0+900x20}
      - {series: 'laplace_serve_requests_total{job="j", status="422"}', values: 0+50x20}
      - {series: 'laplace_serve_requests_total{job="j", status="500"}', values: 0+5x20}
      - {series: 'laplace_serve_errors_total{job="j", code="overloaded"}', values: 0+5x20}
      - {series: 'laplace_serve_errors_total{job="j", code="invalid_image"}', values: 0+50x20}
      - {series: 'laplace_serve_predictions_total{model="m", traffic="live"}', values: 0+900x20}
      - {series: 'laplace_serve_image_errors_total{model="m", code="invalid_image"}', values: 0+50x20}
      - {series: 'laplace_serve_stage_duration_seconds_bucket{model="m", stage="total", le="1.0"}', values: 0+880x20}
      - {series: 'laplace_serve_stage_duration_seconds_bucket{model="m", stage="total", le="2.5"}', values: 0+900x20}
      - {series: 'laplace_serve_stage_duration_seconds_bucket{model="m", stage="total", le="+Inf"}', values: 0+900x20}
      - {series: 'laplace_serve_stage_duration_seconds_count{model="m", stage="total"}', values: 0+900x20}
      - {series: 'laplace_serve_queue_images{instance="a"}', values: 0 1000 1000 1000 500+0x20}
      - {series: 'laplace_serve_queue_limit_images{instance="a"}', values: 1000+0x20}
      - {series: 'laplace_serve_model_load_failing{model="m"}', values: 0 1 1 1 0+0x20}
    promql_expr_test:
      - &never_firing
        expr: count_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 20m
        exp_samples: []

  - name: none fires on a nearly idle server, though its few requests all go badly
    interval: 2m
    input_series:
      - {series: 'up{job="laplace-serve"}', values: 1+0x10}
      - {series: 'laplace_serve_requests_total{job="j", status="500"}', values: 0+1x10}
      - {series: 'laplace_serve_errors_total{job="j", code="overloaded"}', values: 0+1x10}
      - {series: 'laplace_serve_predictions_total{model="m", traffic="live"}', values: 0+1x10}
      - {series: 'laplace_serve_image_errors_total{model="m", code="invalid_image"}', values: 0+1x10}
      - {series: 'laplace_serve_stage_duration_seconds_bucket{model="m", stage="total", le="2.5"}', values: 0+0x10}
      - {series: 'laplace_serve_stage_duration_seconds_bucket{model="m", stage="total", le="+Inf"}', values: 0+1x10}
      - {series: 'laplace_serve_stage_duration_seconds_count{model="m", stage="total"}', values: 0+1x10}
    promql_expr_test: [*never_firing]

  - name: losing every target fires
    interval: 1m
    input_series:
      - {series: 'up{job="laplace-serve"}', values: 1 1 stale}
    alert_rule_test:
      - {alertname: LaplaceServeMissing, eval_time: 5m}
      - alertname: LaplaceServeMissing
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Prometheus knows of no laplace-serve target.
              runbook: docs/runbook.md#laplaceservemissing

  - name: a full store and a failing one have an alert each, and making room has none
    interval: 1m
    input_series:
      - {series: 'laplace_serve_flagged_store_full{job="full", instance="a"}', values: 1+0x20}
      - {series: 'laplace_serve_flagged_store_full{job="full", instance="b"}', values: 1+0x20}
      - {series: 'laplace_serve_flagged_store_full{job="broken"}', values: 0+0x20}
      - {series: 'laplace_serve_flagged_store_dropped_total{job="full", cause="write_failed"}', values: 0+9x20}
      - {series: 'laplace_serve_flagged_store_dropped_total{job="broken", cause="write_failed"}', values: 0+9x20}
      - {series: 'laplace_serve_flagged_store_dropped_total{job="busy", cause="evicted"}', values: 0+900x20}
      - {series: 'laplace_serve_flagged_store_dropped_total{job="busy", cause="slow_disk"}', values: 0+0x3 50+0x16}
    alert_rule_test:
      - alertname: LaplaceServeStoreFull
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: full}
            exp_annotations:
              summary: The store of full takes no more images. Labels fill it, or its disk is full.
              runbook: docs/runbook.md#laplaceservestorefull
      - alertname: LaplaceServeStoreFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: broken}
            exp_annotations:
              summary: The store of broken loses images, as its disk fails or is too slow.
              runbook: docs/runbook.md#laplaceservestorefailing
