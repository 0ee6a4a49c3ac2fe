"""Build dashboards/laplace-serve.json: python docker/grafana/build_dashboard.py

Needs grafana-foundation-sdk, from the `dev` extra.
"""

from pathlib import Path
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import (
    BigValueColorMode,
    BigValueGraphMode,
    BigValueTextMode,
    DataSourceRef,
    HeatmapCellLayout,
    LegendDisplayMode,
    StackingMode,
    TooltipDisplayMode,
)
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DynamicConfigValue,
    Threshold,
    ThresholdsMode,
    VariableOption,
    VariableRefresh,
)
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

OUTPUT = Path(__file__).with_name("dashboards") / "laplace-serve.json"
PROMETHEUS = DataSourceRef(type_val="prometheus", uid="prometheus")

# The model is compared as text, so a dot in its name is only a dot. Versions are hexadecimal.
CHOSEN = 'model="$model", version=~"$version"'
OOD_RATE = "scope:laplace_serve_ood_flags:ratio5m"
OOD_LIMIT = "scope:laplace_serve_ood_flags:limit_ratio5m"
ESTIMATE = "scope:laplace_serve_estimated_accuracy"
DASHES = {"fill": "dash", "dash": [8, 8]}


def rate(metric: str, by: str = "", labels: str = CHOSEN) -> str:
    return f"sum by ({by}) (rate(laplace_serve_{metric}{{{labels}}}[$__rate_interval]))"


def mean(histogram: str) -> str:
    return f"{rate(f'{histogram}_sum')} / {rate(f'{histogram}_count')}"


def feedback(metric: str, by: str = "") -> str:
    return f"sum by ({by}) (increase(laplace_serve_{metric}{{{CHOSEN}}}[1h]))"


def query(expression: str, legend: str, index: int = 0) -> prometheus.Dataquery:
    built = prometheus.Dataquery().datasource(PROMETHEUS).ref_id(ascii_uppercase[index])
    return built.expr(expression).legend_format(legend).range()


def graph(
    title: str, description: str, unit: str, lines: dict[str, str], span: int = 8
) -> timeseries.Panel:
    """`lines` has an expression for each legend."""
    queries = [query(lines[legend], legend, index) for index, legend in enumerate(lines)]
    legend = common.VizLegendOptions().display_mode(LegendDisplayMode.LIST).show_legend(True)
    panel = timeseries.Panel().title(title).description(description).datasource(PROMETHEUS)
    panel.legend(legend).tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
    return panel.targets([*queries]).unit(unit).min(0).span(span).height(8)


def style(color: str, **custom: Any) -> list[DynamicConfigValue]:
    values = {f"custom.{name}": value for name, value in custom.items()}
    values["color"] = {"mode": "fixed", "fixedColor": color}
    return [DynamicConfigValue(name, value) for name, value in values.items()]


def ood_rate() -> timeseries.Panel:
    whole = f'{{{CHOSEN}, scope="model"}}'
    panel = graph(
        "OOD rate against its expected band",
        "The share of live images flagged in the last five minutes. Chance explains anything "
        "inside the band, which narrows as traffic grows. Above it, the drift alert starts.",
        "percentunit",
        {
            "Flagged {{version}}": OOD_RATE + whole,
            "Top of the band {{version}}": OOD_LIMIT + whole,
            "Expected {{version}}": f"max by (version) (laplace_serve_false_flag_rate{{{CHOSEN}}})",
        },
        span=20,
    )
    panel.override_by_query("A", style("orange", lineWidth=3))
    panel.override_by_query("B", style("green", fillOpacity=15))
    return panel.override_by_query("C", style("green", lineStyle=DASHES))


def drift_alerts() -> stat.Panel:
    names = "LaplaceServe(.*Drift|ErrorsOverBudget)"
    firing = f'ALERTS{{alertname=~"{names}", alertstate="firing", {CHOSEN}}}'
    # With no value, Grafana takes the first step's colour, which must not say that all is well.
    colors = {None: "text", 0: "green", 1: "red"}
    steps = [Threshold(value=value, color=color) for value, color in colors.items()]
    return (
        stat.Panel()
        .title("Drift alerts firing")
        .description("For the model and for its sources.")
        .datasource(PROMETHEUS)
        # 0 only where there is traffic to judge, so that silence never looks healthy.
        .with_target(query(f"count({firing}) or 0 * count({OOD_RATE}{{{CHOSEN}}})", "").instant())
        .no_value("No traffic")
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .color_mode(BigValueColorMode.VALUE)
        .graph_mode(BigValueGraphMode.NONE)
        .text_mode(BigValueTextMode.VALUE)
        .span(4)
        .height(8)
    )


def heat_map(title: str, description: str, histogram: str, edges: str) -> heatmap.Panel:
    buckets = rate(f"{histogram}_bucket", "le", f'{CHOSEN}, le=~"{edges}"')
    colors = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Oranges").steps(64)
    return (
        heatmap.Panel()
        .title(title)
        .description(description)
        .datasource(PROMETHEUS)
        .with_target(query(buckets, "{{le}}").format(PromQueryFormat.HEATMAP))
        .calculate(False)
        .rows_frame(heatmap.RowsHeatmapOptions().layout(HeatmapCellLayout.LE))
        .color(colors)
        .span(12)
        .height(8)
    )


def drift_panels() -> list[Any]:
    tenths = "0[.][1-9]|1|1[.]0"  # Rows of equal width, so that uniform values look even.
    named = f'{{{CHOSEN}, scope="source"}}'
    classes = rate("predicted_classes_total", "class_name")
    changed_mix = f"max by (version, scope, source) (laplace_serve_class_mix_changed{{{CHOSEN}}})"
    return [
        ood_rate(),
        drift_alerts(),
        graph(
            "Guard by source",
            "0 is trusted, 1 source_changed and 2 errors_over_budget, on the worst replica. Above "
            "0, the source's decisions are review. The line with no name is for images with none. "
            "One in doubt ends after a day of silence.",
            "none",
            {"{{source}} {{version}}": f"scope:laplace_serve_guard:state{{{CHOSEN}}}"},
            span=12,
        )
        .max(2)
        .decimals(0),
        graph(
            "Class mix changed",
            "1 while the predicted classes come in other shares than among the validation images. "
            "It stops nothing. GET /v1/models/NAME/drift names the classes.",
            "none",
            {"{{scope}} {{source}} {{version}}": changed_mix},
            span=12,
        )
        .max(1)
        .decimals(0)
        .no_value("The bundle does not hold its usual mix"),
        heat_map(
            "OOD p-values",
            "Images a second. Even in distribution; drift piles up in the bottom row.",
            "ood_p_value",
            tenths,
        ),
        heat_map("Confidence", "Images a second, by calibrated confidence.", "confidence", tenths),
        graph(
            "OOD rate by source",
            "Each source's rate as a multiple of its own limit. Above 1 is drift.",
            "none",
            {"{{source}} {{version}}": f"{OOD_RATE}{named} / {OOD_LIMIT}{named}"},
        ).no_value("No request names a source"),
        graph(
            "Class mix",
            "Each predicted class's share of live images.",
            "percentunit",
            {"{{class_name}}": f"({classes} > 0) / scalar({rate('predicted_classes_total')})"},
        )
        .stacking(common.StackingConfig().mode(StackingMode.NORMAL))
        .fill_opacity(60)
        .max(1),
        graph(
            "Prediction set size",
            "Classes that cannot be ruled out, on average.",
            "none",
            {"Mean": mean("prediction_set_size")},
        ),
    ]


def estimated_accuracy() -> timeseries.Panel:
    whole = f'{{{CHOSEN}, scope="model"}}'
    correct, labels = (
        feedback(f"feedback_{name}", "version") for name in ("correct_total", "total")
    )
    panel = graph(
        "Estimated accuracy",
        "From the confidence of the last five minutes' images, with no labels. It cannot see "
        "errors that leave the network confident: where the last hour's feedback on a random "
        "sample disagrees, trust the feedback.",
        "percentunit",
        {
            "Estimate {{version}}": f"{ESTIMATE}:value5m{whole}",
            "Low {{version}}": f"{ESTIMATE}:low5m{whole}",
            "High {{version}}": f"{ESTIMATE}:high5m{whole}",
            "From feedback {{version}}": f"{correct} / ({labels} > 0)",
            "On validation images {{version}}": f"{ESTIMATE}:usual5m{whole}",
        },
        span=12,
    )
    panel.override_by_query("A", style("blue", lineWidth=3))
    for end in "BC":
        panel.override_by_query(end, style("blue", lineStyle=DASHES))
    panel.override_by_query("D", style("orange", lineWidth=3))
    panel.override_by_query("E", style("green", lineStyle=DASHES))
    return panel.max(1).no_value("The bundle has no estimator")


def accuracy_panels() -> list[Any]:
    def review_rate(by: str = "", labels: str = CHOSEN) -> str:
        reviews = rate("decisions_total", by, f'{labels}, decision="review"')
        return f"{reviews} / ({rate('decisions_total', by, labels)} > 0)"

    decided = f"({rate('decisions_total')} > 0)"
    reasons = rate("ood_reasons_total", "source, reason")
    images = rate("predictions_total", "source", f'{CHOSEN}, traffic="live"')
    return [
        estimated_accuracy(),
        graph(
            "Estimated accuracy by source",
            "Of each named source with at least 30 images in the last five minutes.",
            "percentunit",
            {"{{source}} {{version}}": f'{ESTIMATE}:value5m{{{CHOSEN}, scope="source"}}'},
            span=12,
        )
        .max(1)
        .no_value("No named source has an estimate"),
        graph(
            "Review rate",
            "The share of live images whose decision is review.",
            "percentunit",
            {"All": review_rate(), "{{source}}": review_rate("source", f'{CHOSEN}, source!=""')},
        )
        .override_by_query("A", style("orange", lineWidth=3))
        .no_value("No traffic, or no --max-error"),
        graph(
            "Reviews by reason",
            "The share of live images with each review_reason.",
            "percentunit",
            {"{{reason}}": f"{rate('reviews_total', 'reason')} / on () group_left () {decided}"},
        )
        .stacking(common.StackingConfig().mode(StackingMode.NORMAL))
        .fill_opacity(60)
        .no_value("No traffic, or no --max-error"),
        graph(
            "Reasons by source",
            "The share of each source's live images that are flagged for each reason.",
            "percentunit",
            {"{{source}} {{reason}}": f"({reasons} > 0) / on (source) group_left {images}"},
        ).no_value("No flags"),
    ]


def calibration_panels() -> list[Any]:
    labels = f"({feedback('feedback_total')} > 0)"
    correct, confidence = "feedback_correct_total", "feedback_confidence_total"
    gaps = f"sum(abs({feedback(correct, 'bin')} - {feedback(confidence, 'bin')}))"
    # A weighted mean, so that it holds whether or not the replicas share a store.
    sampled = f"laplace_serve_sample_fair_labels{{{CHOSEN}}}"
    right = f"sum by (version) (laplace_serve_sample_accuracy{{{CHOSEN}}} * {sampled})"
    return [
        graph(
            "Accuracy on the random sample",
            "By the labels that nobody picked. Other feedback may be biased.",
            "percentunit",
            {"{{version}}": f"{right} / sum by (version) ({sampled})"},
            span=6,
        )
        .max(1)
        .no_value("No labelled sample"),
        graph(
            "Accuracy and confidence",
            "Of the last hour's feedback. They agree in a calibrated model.",
            "percentunit",
            {
                "Accuracy": f"{feedback(correct)} / {labels}",
                "Mean confidence": f"{feedback(confidence)} / {labels}",
            },
            span=6,
        ).no_value("No feedback"),
        graph(
            "Calibration error",
            "ECE of the last hour's feedback, in 15 bins. With few labels it reads high.",
            "percentunit",
            {"ECE": f"{gaps} / {labels}"},
            span=6,
        ).no_value("No feedback"),
        graph(
            "Feedback",
            "True labels received in the last hour.",
            "short",
            {"Labels": feedback("feedback_total")},
            span=6,
        ).no_value("No feedback"),
    ]


def candidate_panels() -> list[Any]:
    def total(metric: str, by: str = "") -> str:
        return f"sum by ({by}) (laplace_serve_candidate_{metric}{{{CHOSEN}}})"

    def per_image(metric: str, by: str = "role") -> str:
        images = rate("candidate_images_total")
        return f"{rate(f'candidate_{metric}_total', by)} / on () group_left () ({images} > 0)"

    def per_label(metric: str) -> str:
        return f"{total(metric, 'role')} / on () group_left () ({total('labelled_images')} > 0)"

    panels = [
        graph(
            "Candidate's verdict",
            "Replicas with each verdict. GET /v1/models/NAME/candidate gives the reasons.",
            "none",
            {"{{candidate}} {{verdict}}": total("verdict", "candidate, verdict")},
        ),
        graph(
            "Candidate's differences",
            "The share of images on which the two versions differ.",
            "percentunit",
            {"{{field}}": per_image("differences", "field")},
        ),
        graph(
            "Candidate's traffic",
            "Images a second that both versions scored, or that were dropped to spare the server.",
            "short",
            {
                "Compared": rate("candidate_images_total"),
                "Dropped": rate("candidate_dropped_total"),
            },
        ),
        graph(
            "Candidate's flags and reviews",
            "Each version's share, of the same images.",
            "percentunit",
            {"Flagged, {{role}}": per_image("flags"), "Review, {{role}}": per_image("reviews")},
        ),
        graph(
            "Candidate's confidence",
            "Each version's mean, on the same images.",
            "percentunit",
            {"{{role}}": per_image("confidence")},
        ),
        graph(
            "Candidate's accuracy and calibration",
            "On the compared images that have feedback. A lower Brier score is better.",
            "percentunit",
            {
                "Accuracy, {{role}}": per_label("correct_images"),
                "Brier score, {{role}}": per_label("squared_error"),
            },
        ),
    ]
    return [panel.no_value("No candidate, or nothing to compare") for panel in panels]


def model_panels() -> list[Any]:
    def quantile(share: float, labels: str, by: str = "le") -> str:
        return f"histogram_quantile({share}, {rate('stage_duration_seconds_bucket', by, labels)})"

    total, parts = f'{CHOSEN}, stage="total"', f'{CHOSEN}, stage!="total"'
    return [
        graph(
            "Images",
            "Scored a second.",
            "short",
            {"{{traffic}} {{version}}": rate("predictions_total", "traffic, version")},
            span=6,
        ),
        graph(
            "Latency",
            "Of a live image, from entering the queue to its answer.",
            "s",
            {f"p{percent}": quantile(percent / 100, total) for percent in (50, 95, 99)},
            span=6,
        ),
        graph(
            "Latency by stage",
            "The 95th percentile.",
            "s",
            {"{{stage}}": quantile(0.95, parts, "le, stage")},
            span=6,
        ),
        graph(
            "Batch size",
            "Images in one engine call, on average.",
            "none",
            {"Mean": mean("batch_size")},
            span=6,
        ),
    ]


def server_panels() -> list[Any]:
    def fullness(unit: str) -> str:
        return f"max(laplace_serve_queue_{unit} / laplace_serve_queue_limit_{unit})"

    return [
        graph(
            "Requests",
            "By HTTP status.",
            "reqps",
            {"{{status}}": rate("requests_total", "status", "")},
        ),
        graph(
            "Errors",
            "A second, by code: of whole requests, and of single images for the chosen model.",
            "short",
            {
                "Requests: {{code}}": f"{rate('errors_total', 'code', '')} > 0",
                "Images: {{code}}": f"{rate('image_errors_total', 'code')} > 0",
            },
        ).no_value("No errors"),
        graph(
            "Queue",
            "The fullest replica's, as a share of its limit.",
            "percentunit",
            {"Images": fullness("images"), "Bytes": fullness("bytes")},
        ),
        graph(
            "Jobs",
            "Batch jobs, by state.",
            "none",
            {"{{state}}": "sum by (state) (laplace_serve_jobs)"},
            span=12,
        ),
        graph(
            "Replicas",
            "How many hold each version, and how many fail to load a bundle.",
            "none",
            {
                "{{model}} {{version}} {{role}}: {{engine}} on {{device}}": (
                    "sum by (model, version, role, engine, device) (laplace_serve_model_info)"
                ),
                "{{model}} does not load": "sum by (model) (laplace_serve_model_load_failing)",
            },
            span=12,
        ),
    ]


def variable(name: str, series: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(PROMETHEUS)
        .query(f"label_values({series}, {name})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
    )


def build() -> str:
    version = variable("version", 'laplace_serve_false_flag_rate{model="$model"}')
    version.multi(True).include_all(True).all_value(".*")
    version.current(VariableOption(text="All", value="$__all"))
    board = (
        dashboard.Dashboard("laplace-serve")
        .uid("laplace-serve")
        .time("now-30m", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(variable("model", "laplace_serve_false_flag_rate"))
        .with_variable(version)
    )
    rows = {
        "Drift": drift_panels(),
        "Accuracy and review": accuracy_panels(),
        "Live calibration": calibration_panels(),
        "Candidate against the serving version": candidate_panels(),
        "Traffic and latency": model_panels(),
        "Servers, all models": server_panels(),
    }
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    built = board.build()
    for number, panel in enumerate(built.panels or [], 1):
        panel.id_val = number
    return JSONEncoder(sort_keys=True, indent=2).encode(built) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(build())
    print(f"Wrote {OUTPUT}")
