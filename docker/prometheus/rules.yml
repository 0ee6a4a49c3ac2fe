# Needs Prometheus 2.42 or later. docs/monitoring.md explains the drift and accuracy rules,
# and docs/runbook.md has an entry for each alert.
groups:
  - name: laplace-serve-drift
    # The limit's budget is for 1,440 evaluations a day.
    interval: 1m
    rules:
      # Not increase(): it extrapolates, which overstates the evidence, and it misses a new source's
      # first images. A series that was born while its target was being scraped counts from zero.
      - record: source:laplace_serve_predictions:count5m
        expr: |
          sum by (model, version, source) (
            (
              laplace_serve_predictions_total{traffic="live"}
              and count_over_time(laplace_serve_predictions_total{traffic="live"}[5m])
                < on (job, instance) group_left max by (job, instance) (sum_over_time(up[5m]))
            )
            or last_over_time(laplace_serve_predictions_total{traffic="live"}[5m])
              - min_over_time(laplace_serve_predictions_total{traffic="live"}[5m])
          )
      - record: source:laplace_serve_ood_flags:count5m
        expr: |
          sum by (model, version, source) (
            (
              laplace_serve_ood_flags_total{traffic="live"}
              and count_over_time(laplace_serve_ood_flags_total{traffic="live"}[5m])
                < on (job, instance) group_left max by (job, instance) (sum_over_time(up[5m]))
            )
            or last_over_time(laplace_serve_ood_flags_total{traffic="live"}[5m])
              - min_over_time(laplace_serve_ood_flags_total{traffic="live"}[5m])
          )

      # What is judged: all of a version's traffic (scope="model"), and each named source's.
      - record: scope:laplace_serve_predictions:count5m
        expr: sum by (model, version) (source:laplace_serve_predictions:count5m) > 0
        labels: {scope: model}
      - record: scope:laplace_serve_predictions:count5m
        expr: source:laplace_serve_predictions:count5m{source!=""} > 0
        labels: {scope: source}
      - record: scope:laplace_serve_ood_flags:count5m
        expr: sum by (model, version) (source:laplace_serve_ood_flags:count5m)
        labels: {scope: model}
      - record: scope:laplace_serve_ood_flags:count5m
        expr: source:laplace_serve_ood_flags:count5m{source!=""}
        labels: {scope: source}

      - record: scope:laplace_serve_ood_flags:ratio5m
        expr: scope:laplace_serve_ood_flags:count5m / scope:laplace_serve_predictions:count5m

      # The terms of flag_limit in service/monitoring/drift.py, each with the labels of what is judged.
      # A source has the bound of its head, and a model the mean over its images.
      - record: source:laplace_serve_drift:head_bound
        expr: |
          max by (model, version, source) (
            label_replace(laplace_serve_false_flag_rate_bound{head!=""}, "source", "$1", "head", "(.+)")
          )
          or 0 * source:laplace_serve_predictions:count5m
            + on (model, version) group_left
              max by (model, version) (laplace_serve_false_flag_rate_bound{head=""})
      - record: scope:laplace_serve_drift:head_bound
        expr: |
          sum by (model, version) (source:laplace_serve_drift:head_bound * source:laplace_serve_predictions:count5m)
          / (sum by (model, version) (source:laplace_serve_predictions:count5m) > 0)
        labels: {scope: model}
      - record: scope:laplace_serve_drift:head_bound
        expr: source:laplace_serve_drift:head_bound{source!=""}
        labels: {scope: source}
      - record: scope:laplace_serve_drift:bound
        expr: |
          clamp_max(
            (
              max by (model, version, scope, source) (laplace_serve_class_mix_allowance)
                and scope:laplace_serve_predictions:count5m
              or 0 * scope:laplace_serve_predictions:count5m
            )
            + scope:laplace_serve_drift:head_bound,
            1
          )
      - record: scope:laplace_serve_drift:burst
        expr: |
          0 * scope:laplace_serve_predictions:count5m
          + on (model, version) group_left
            max by (model, version) (laplace_serve_drift_burst_images)
      - record: scope:laplace_serve_drift:z_squared
        expr: |
          0 * scope:laplace_serve_predictions:count5m + 17.57
          + on (model, version, scope) group_left 2 * ln(
            2 * count by (model, version, scope) (scope:laplace_serve_predictions:count5m{scope="source"})
            or count by (model, version, scope) (scope:laplace_serve_predictions:count5m{scope="model"})
          )
      - record: scope:laplace_serve_ood_flags:limit_ratio5m
        expr: |
          clamp_max(
            (
              scope:laplace_serve_predictions:count5m * scope:laplace_serve_drift:bound
              + sqrt(
                scope:laplace_serve_drift:z_squared * scope:laplace_serve_drift:burst
                * scope:laplace_serve_predictions:count5m
                * scope:laplace_serve_drift:bound * (1 - scope:laplace_serve_drift:bound)
              )
              + scope:laplace_serve_drift:burst * (
                (scope:laplace_serve_drift:z_squared - 1)
                * clamp_min(1 - 2 * scope:laplace_serve_drift:bound, 0) / 6
                + 0.5
              )
            ) / scope:laplace_serve_predictions:count5m,
            1
          )

      # The worst replica's guard. That of the images with no source has scope="model".
      # A replica that has not heard from a source for a day has no say.
      - record: scope:laplace_serve_guard:state
        expr: max by (model, version) (laplace_serve_guard_state{source=""} unless laplace_serve_guard_silent == 1)
        labels: {scope: model}
      - record: scope:laplace_serve_guard:state
        expr: max by (model, version, source) (laplace_serve_guard_state{source!=""} unless laplace_serve_guard_silent == 1)
        labels: {scope: source}

      # The verdict of /drift. The flags and the guard start the same alert, so that one change
      # raises one; a negative value tells the summary that it was the guard alone. The flags start
      # it above the limit and hold it down to the lower bound, so that it does not flap.
      - alert: LaplaceServeDrift
        expr: |
          (
            scope:laplace_serve_ood_flags:ratio5m{scope="model"} > scope:laplace_serve_ood_flags:limit_ratio5m
            or -(scope:laplace_serve_guard:state{scope="model"} == 1)
            or scope:laplace_serve_ood_flags:ratio5m{scope="model"} > scope:laplace_serve_drift:bound
              and on (model, version) ALERTS{alertname="LaplaceServeDrift", alertstate="firing"}
          ) unless scope:laplace_serve_guard:state == 2
        for: 1m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ if lt $value 0.0 }}The guard finds that the images for {{ $labels.model }} have changed.
            {{- else }}{{ $value | humanizePercentage }} of the images for {{ $labels.model }} are flagged
            as out of distribution.{{ end }}
          runbook: docs/runbook.md#laplaceservedrift
      - alert: LaplaceServeSourceDrift
        expr: |
          (
            scope:laplace_serve_ood_flags:ratio5m{scope="source"} > scope:laplace_serve_ood_flags:limit_ratio5m
            or -(scope:laplace_serve_guard:state{scope="source"} == 1)
            or scope:laplace_serve_ood_flags:ratio5m{scope="source"} > scope:laplace_serve_drift:bound
              and on (model, version, source) ALERTS{alertname="LaplaceServeSourceDrift", alertstate="firing"}
          ) unless scope:laplace_serve_guard:state == 2
        for: 1m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if lt $value 0.0 }}The guard finds that the images from {{ $labels.source }} for
            {{ $labels.model }} have changed.
            {{- else }}{{ $value | humanizePercentage }} of the images from {{ $labels.source }} for
            {{ $labels.model }} are flagged as out of distribution.{{ end }}
          runbook: docs/runbook.md#laplaceservesourcedrift
      # In place of those two. It does not end by itself.
      - alert: LaplaceServeErrorsOverBudget
        expr: scope:laplace_serve_guard:state == 2
        for: 1m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            Labels show more errors than the budget of {{ $labels.model }} allows
            {{- with $labels.source }} on {{ . }}{{ end }}, so its answers go to review.
          runbook: docs/runbook.md#laplaceserveerrorsoverbudget

      # Changed images change the predicted classes too, and have their alert. One camera often has
      # a mix of its own for good, so only the whole model's counts.
      - alert: LaplaceServeClassMix
        expr: |
          min by (model, version) (laplace_serve_class_mix_changed{scope="model"}) == 1
          unless on (model, version) scope:laplace_serve_guard:state > 0
        for: 15m
        keep_firing_for: 15m
        labels: {severity: info}
        annotations:
          summary: The classes that {{ $labels.model }} predicts come in unusual shares.
          runbook: docs/runbook.md#laplaceserveclassmix

      # The estimated accuracy. In this group, since it divides by the counts of the same instant.
      - record: source:laplace_serve_squared_confidence:sum5m
        expr: |
          sum by (model, version, head, source) (
            (
              laplace_serve_squared_confidence_total
              and count_over_time(laplace_serve_squared_confidence_total[5m])
                < on (job, instance) group_left max by (job, instance) (sum_over_time(up[5m]))
            )
            or last_over_time(laplace_serve_squared_confidence_total[5m])
              - min_over_time(laplace_serve_squared_confidence_total[5m])
          )
      # Each head has an estimator of its own, so the head: series split each scope by head.
      - record: head:laplace_serve_squared_confidence:sum5m
        expr: sum by (model, version, head) (source:laplace_serve_squared_confidence:sum5m)
        labels: {scope: model}
      - record: head:laplace_serve_squared_confidence:sum5m
        expr: source:laplace_serve_squared_confidence:sum5m{source!=""}
        labels: {scope: source}
      - record: source:laplace_serve_estimator_predictions:count5m
        expr: |
          sum by (model, version, head, source, class_index) (
            (
              laplace_serve_accuracy_estimator_predictions_total
              and count_over_time(laplace_serve_accuracy_estimator_predictions_total[5m])
                < on (job, instance) group_left max by (job, instance) (sum_over_time(up[5m]))
            )
            or last_over_time(laplace_serve_accuracy_estimator_predictions_total[5m])
              - min_over_time(laplace_serve_accuracy_estimator_predictions_total[5m])
          )
      - record: head:laplace_serve_estimator_predictions:count5m
        expr: sum by (model, version, head, class_index) (source:laplace_serve_estimator_predictions:count5m)
        labels: {scope: model}
      - record: head:laplace_serve_estimator_predictions:count5m
        expr: source:laplace_serve_estimator_predictions:count5m{source!=""}
        labels: {scope: source}
      - record: source:laplace_serve_estimated_accuracy:images5m
        expr: |
          0 * source:laplace_serve_squared_confidence:sum5m
          + ignoring (head) group_left source:laplace_serve_predictions:count5m > 0
      - record: head:laplace_serve_estimated_accuracy:images5m
        expr: sum by (model, version, head) (source:laplace_serve_estimated_accuracy:images5m)
        labels: {scope: model}
      - record: head:laplace_serve_estimated_accuracy:images5m
        expr: source:laplace_serve_estimated_accuracy:images5m{source!=""}
        labels: {scope: source}

      # The terms of AccuracyEstimator.terms in models/head/accuracy.py, for each head.
      - record: head:laplace_serve_estimated_accuracy:doubt5m
        expr: |
          max by (model, version, head) (laplace_serve_accuracy_estimator_squared_confidence)
          - on (model, version, head) group_right
            head:laplace_serve_squared_confidence:sum5m / head:laplace_serve_estimated_accuracy:images5m
      # "a < b or b" is the lesser of the two.
      - record: head:laplace_serve_estimated_accuracy:crowding5m
        expr: |
          (
            sum without (class_index) (clamp_min(
              head:laplace_serve_estimator_predictions:count5m
              / ignoring (class_index) group_left head:laplace_serve_estimated_accuracy:images5m
              - on (model, version, head, class_index) group_left
                max by (model, version, head, class_index) (laplace_serve_accuracy_estimator_class_share),
              0
            ))
            and head:laplace_serve_estimated_accuracy:images5m / ignoring (head) group_left scope:laplace_serve_drift:burst >= 30
            or 0 * head:laplace_serve_estimated_accuracy:doubt5m
          ) < 2 * clamp_min(head:laplace_serve_estimated_accuracy:doubt5m, 0)
          or 2 * clamp_min(head:laplace_serve_estimated_accuracy:doubt5m, 0)
      - record: head:laplace_serve_estimated_accuracy:fall5m
        expr: |
          max by (model, version, head) (laplace_serve_accuracy_estimator_slope)
          * on (model, version, head) group_right () head:laplace_serve_estimated_accuracy:doubt5m
          + (
            max by (model, version, head) (laplace_serve_accuracy_estimator_crowding_slope)
            * on (model, version, head) group_right () head:laplace_serve_estimated_accuracy:crowding5m
            or 0 * head:laplace_serve_estimated_accuracy:doubt5m
          )

      # Their means over each scope's images, and from those Terms.estimate.
      - record: scope:laplace_serve_estimated_accuracy:draws5m
        expr: floor(sum without (head) (head:laplace_serve_estimated_accuracy:images5m) / scope:laplace_serve_drift:burst) >= 30
      - record: head:laplace_serve_estimated_accuracy:share5m
        expr: |
          head:laplace_serve_estimated_accuracy:images5m
          / ignoring (head) group_left sum without (head) (head:laplace_serve_estimated_accuracy:images5m)
          and ignoring (head) scope:laplace_serve_estimated_accuracy:draws5m
      - record: scope:laplace_serve_estimated_accuracy:doubt5m
        expr: sum without (head) (head:laplace_serve_estimated_accuracy:share5m * head:laplace_serve_estimated_accuracy:doubt5m)
      - record: scope:laplace_serve_estimated_accuracy:fall5m
        expr: sum without (head) (head:laplace_serve_estimated_accuracy:share5m * head:laplace_serve_estimated_accuracy:fall5m)
      - record: scope:laplace_serve_estimated_accuracy:usual5m
        expr: |
          sum without (head) (
            head:laplace_serve_estimated_accuracy:share5m * on (model, version, head) group_left
              max by (model, version, head) (laplace_serve_accuracy_estimator_accuracy)
          )
      - record: scope:laplace_serve_estimated_accuracy:value5m
        expr: clamp(scope:laplace_serve_estimated_accuracy:usual5m - scope:laplace_serve_estimated_accuracy:fall5m, 0, 1)
      - record: scope:laplace_serve_estimated_accuracy:miss5m
        expr: |
          sum without (head) (
            head:laplace_serve_estimated_accuracy:share5m * (
              abs(head:laplace_serve_estimated_accuracy:fall5m) > abs(head:laplace_serve_estimated_accuracy:doubt5m)
              or abs(head:laplace_serve_estimated_accuracy:doubt5m)
            )
            * on (model, version, head) group_left
              max by (model, version, head) (laplace_serve_accuracy_estimator_spread_slope)
          )
      - record: scope:laplace_serve_estimated_accuracy:margin5m
        expr: |
          sqrt(
            sum without (head) (
              head:laplace_serve_estimated_accuracy:share5m * on (model, version, head) group_left
                max by (model, version, head) (laplace_serve_accuracy_estimator_base_spread)
            )
            + scope:laplace_serve_estimated_accuracy:miss5m
            + 4 * scope:laplace_serve_estimated_accuracy:value5m
              * (1 - scope:laplace_serve_estimated_accuracy:value5m)
              / scope:laplace_serve_estimated_accuracy:draws5m
          )
      - record: scope:laplace_serve_estimated_accuracy:low5m
        expr: |
          clamp_min(
            scope:laplace_serve_estimated_accuracy:value5m - sqrt(
              scope:laplace_serve_estimated_accuracy:margin5m ^ 2
              + (2 ^ 2 - 1) * scope:laplace_serve_estimated_accuracy:miss5m
            ),
            0
          )
      - record: scope:laplace_serve_estimated_accuracy:high5m
        expr: |
          clamp_max(
            scope:laplace_serve_estimated_accuracy:value5m + scope:laplace_serve_estimated_accuracy:margin5m, 1
          )

      # The estimate, where it has fallen by ten points, and the confidence beyond chance by the drift
      # rules' z. A number in [0, 1] with the mean m has a variance of at most m(1 - m). Not by the
      # interval: that widens with the fall, and for some networks would hide even a collapse.
      - record: scope:laplace_serve_estimated_accuracy:fallen5m
        expr: |
          scope:laplace_serve_estimated_accuracy:value5m
          and scope:laplace_serve_estimated_accuracy:fall5m > 0.1
          and scope:laplace_serve_estimated_accuracy:doubt5m > sqrt(
            scope:laplace_serve_drift:z_squared / scope:laplace_serve_estimated_accuracy:draws5m
            * sum without (head) (
              head:laplace_serve_estimated_accuracy:share5m
              * on (model, version, head) group_left max by (model, version, head) (
                laplace_serve_accuracy_estimator_squared_confidence
                * (1 - laplace_serve_accuracy_estimator_squared_confidence)
              )
            )
          )
      - alert: LaplaceServeAccuracyDrop
        expr: round(scope:laplace_serve_estimated_accuracy:fallen5m{scope="model"}, 0.01)
        for: 3m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            The accuracy of {{ $labels.model }} has fallen from
            {{ printf "round(scope:laplace_serve_estimated_accuracy:usual5m{model=%q, version=%q, source=%q}, 0.01)"
            $labels.model $labels.version $labels.source
            | query | first | value | humanizePercentage }} to about {{ $value | humanizePercentage }}.
          runbook: docs/runbook.md#laplaceserveaccuracydrop
      - alert: LaplaceServeSourceAccuracyDrop
        expr: round(scope:laplace_serve_estimated_accuracy:fallen5m{scope="source"}, 0.01)
        for: 3m
        keep_firing_for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The accuracy of {{ $labels.model }} has fallen from
            {{ printf "round(scope:laplace_serve_estimated_accuracy:usual5m{model=%q, version=%q, source=%q}, 0.01)"
            $labels.model $labels.version $labels.source
            | query | first | value | humanizePercentage }} to about {{ $value | humanizePercentage }}
            on {{ $labels.source }}.
          runbook: docs/runbook.md#laplaceservesourceaccuracydrop

  # Each share also needs a count, so that one fault on an idle server wakes nobody.
  - name: laplace-serve-health
    rules:
      - alert: LaplaceServeDown
        expr: up{job=~"laplace-serve.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }}.
          runbook: docs/runbook.md#laplaceservedown
      - alert: LaplaceServeMissing
        expr: absent(up{job=~"laplace-serve.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus knows of no laplace-serve target.
          runbook: docs/runbook.md#laplaceservemissing
      - alert: LaplaceServeErrors
        expr: |
          (sum by (job) (increase(laplace_serve_requests_total{status=~"5.."}[5m])) >= 5)
          / sum by (job) (increase(laplace_serve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail in the server."
          runbook: docs/runbook.md#laplaceserveerrors
      # A batch answers 200 even if every image in it is bad.
      - alert: LaplaceServeImageErrors
        expr: |
          (sum by (model) (increase(laplace_serve_image_errors_total[5m])) >= 5)
          / (
            sum by (model) (increase(laplace_serve_image_errors_total[5m]))
            + sum by (model) (increase(laplace_serve_predictions_total{traffic="live"}[5m]))
          ) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the images for {{ $labels.model }} get no answer.
          runbook: docs/runbook.md#laplaceserveimageerrors
      - alert: LaplaceServeSlow
        expr: |
          histogram_quantile(
            0.95,
            sum by (model, le) (rate(laplace_serve_stage_duration_seconds_bucket{stage="total"}[5m]))
          ) > 1
          and sum by (model) (increase(laplace_serve_stage_duration_seconds_count{stage="total"}[5m])) >= 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            One image in 20 for {{ $labels.model }} takes {{ $value | humanizeDuration }} or more.
          runbook: docs/runbook.md#laplaceserveslow
      - alert: LaplaceServeQueueFull
        expr: |
          avg_over_time(laplace_serve_queue_images[5m]) / laplace_serve_queue_limit_images > 0.8
          or avg_over_time(laplace_serve_queue_bytes[5m]) / laplace_serve_queue_limit_bytes > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The queue of {{ $labels.instance }} is {{ $value | humanizePercentage }} full.
          runbook: docs/runbook.md#laplaceservequeuefull
      - alert: LaplaceServeOverloaded
        expr: |
          (sum by (job) (increase(laplace_serve_errors_total{code="overloaded"}[5m])) >= 5)
          / sum by (job) (increase(laplace_serve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests are refused for lack of capacity."
          runbook: docs/runbook.md#laplaceserveoverloaded
      - alert: LaplaceServeLoadFailing
        expr: max by (model) (laplace_serve_model_load_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The bundle that should serve {{ $labels.model }} does not load.
          runbook: docs/runbook.md#laplaceserveloadfailing
      - alert: LaplaceServeStoreFull
        expr: max by (job) (laplace_serve_flagged_store_full) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The store of {{ $labels.job }} takes no more images. Labels fill it, or its disk is full.
          runbook: docs/runbook.md#laplaceservestorefull
      - alert: LaplaceServeStoreFailing
        expr: |
          sum by (job) (
            increase(laplace_serve_flagged_store_dropped_total{cause=~"write_failed|slow_disk"}[10m])
          ) > 0
          unless max by (job) (laplace_serve_flagged_store_full) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The store of {{ $labels.job }} loses images, as its disk fails or is too slow.
          runbook: docs/runbook.md#laplaceservestorefailing
