import itertools
import re
from collections import Counter
from types import SimpleNamespace

import yaml

from laplace_serve.models.head.accuracy import AccuracyEstimator
from laplace_serve.service.inference.guards import Doubt
from laplace_serve.service.monitoring.drift import GUARD_STATES, Baseline, ClassMix, Source, judge
from laplace_serve.service.monitoring.traffic import Counts
from support.prometheus import SHIPPED, promtool, shipped


def test_promtool_accepts_the_configuration_and_passes_the_rules_tests():
    promtool("check", "config", SHIPPED / "prometheus.yml")
    promtool("test", "rules", SHIPPED / "rules_test.yml")


def test_every_alert_has_a_runbook_entry_and_a_test():
    rules = [rule for group in shipped("rules.yml")["groups"] for rule in group["rules"]]
    links = {rule["alert"]: rule["annotations"]["runbook"] for rule in rules if "alert" in rule}
    runbook = (SHIPPED.parents[1] / "docs" / "runbook.md").read_text()
    entries = re.findall(r"^## (\w+)$", runbook, re.MULTILINE)
    assert links == {name: f"docs/runbook.md#{name.lower()}" for name in entries}
    assert set(re.findall(r"LaplaceServe\w+", str(shipped("rules_test.yml")))) == set(links)


def of(head):
    return f',head="{head}"' * bool(head)


def judged_by(heads, by_source, burst, doubts=()):
    """All traffic together, and each named source."""
    sources = {
        name: Source(heads.get(name, heads[""]), counts, doubt=dict(doubts).get(name))
        for name, counts in ({"": Counts()} | by_source).items()
    }
    verdicts = judge(sources, burst)
    return verdicts.pop(None), verdicts


def traffic_at_the_limit():
    """Sources with the last count that is not drift, and with the first that is."""
    grid = itertools.product([1, 4, 9, 60, 1000, 250_000], [0.003, 0.0606, 0.7], [1, 7.5], [0, 1])
    for (images, bound, burst, extra), names in itertools.product(grid, [[""], ["", "a", "b"]]):
        heads = {"": Baseline(bound)} | ({"a": Baseline(bound / 2)} if burst == 1 else {})
        overall, sources = judged_by(heads, {name: Counts(images, 0) for name in names}, burst)
        limit = sources.get("a", overall).ood_rate_limit
        flags = min(int(limit * images) + extra, images)
        yield {name: Counts(images, 0 if name == "b" else flags) for name in names}, heads, burst


def test_the_rules_and_the_json_give_the_same_limits_and_verdicts(tmp_path):
    series, limits, drifting = {}, 0, []
    for number, (by_source, heads, burst) in enumerate(traffic_at_the_limit()):
        version = f'model="m",version="{number}"'
        for replica in (0, 1):
            own = f'{version},instance="{replica}"'
            for head, baseline in heads.items():
                bound = baseline.bound
                series[f"laplace_serve_false_flag_rate_bound{{{own}{of(head)}}}"] = f"{bound}+0x4"
            series[f"laplace_serve_drift_burst_images{{{own}}}"] = f"{burst}+0x4"
            # A source with no traffic takes no share of the budget.
            for source, counts in (by_source | {"idle": Counts()}).items():
                labels = f'{own},traffic="live"' + f',source="{source}"' * bool(source)
                for name, count in (("predictions", counts.images), ("ood_flags", counts.flags)):
                    half = (count + replica) // 2
                    series[f"laplace_serve_{name}_total{{{labels}}}"] = f"7 7 {7 + half}+0x2"
        overall, sources = judged_by(heads, by_source, burst)
        judged = {f'scope="source",source="{name}"': each for name, each in sources.items()}
        for scope, verdict in (judged | {'scope="model"': overall}).items():
            series[f"json_limit{{{version},{scope}}}"] = f"{verdict.ood_rate_limit!r}+0x4"
            limits += 1
            if verdict.verdict == "drift":
                drifting.append({"labels": f"{{{version},{scope}}}", "value": 1})
    assert 30 < len(drifting) < limits - 30

    expected = {
        "count(abs(scope:laplace_serve_ood_flags:limit_ratio5m - json_limit) < 1e-12)": [
            {"value": limits}
        ],
        'count by (model, version, scope, source) (ALERTS{alertstate="firing"})': drifting,
    }
    check_with_promtool(tmp_path, series, expected)


def test_a_source_has_one_alert_exactly_when_its_verdict_is_drift(tmp_path):
    series, drifting = {}, []
    grid = itertools.product(GUARD_STATES, [0, 50, 150, 600], [0, 0.12], ["", "a"], [False, True])
    for number, (state, flags, allowance, source, is_silent) in enumerate(grid):
        if is_silent and (flags or state == "trusted"):
            continue
        images, version = 1000 * bool(flags), f'model="m",version="{number}"'
        named = f',source="{source}"' * bool(source)
        scope = f'scope="{"source" if source else "model"}"{named}'
        for name, values in {
            f"false_flag_rate_bound{{{version}}}": "0.06x4",
            f"drift_burst_images{{{version}}}": "1x4",
            f"guard_state{{{version}{named}}}": f"{GUARD_STATES.index(state)}x4",
            f"class_mix_allowance{{{version},{scope}}}": f"{allowance}x4",
            f'predictions_total{{{version}{named},traffic="live"}}': f"0 0 {images}x2",
            f'ood_flags_total{{{version}{named},traffic="live"}}': f"0 0 {flags}x2",
        }.items():
            series[f"laplace_serve_{name}"] = values
        series[f"laplace_serve_guard_silent{{{version}{named}}}"] = f"{is_silent:d}x4"
        mix = ClassMix(changed=True, moved=[], ood_rate_allowance=allowance)
        heads = {"": Baseline(0.06, mix=SimpleNamespace(compare=lambda *_, mix=mix: mix))}
        doubts = {} if state == "trusted" else {source: Doubt(state, 1, is_silent)}
        overall, sources = judged_by(heads, {source: Counts(images, flags)}, 1, doubts)
        series[f"judged{{{version},{scope}}}"] = "1x4"
        if sources.get(source, overall).verdict == "drift":
            drifting.append({"labels": f"{{{version},{scope}}}", "value": 1})
    assert len(drifting) == 38
    alerts = 'count by (model, version, scope, source) (ALERTS{alertstate="firing"}) and judged'
    check_with_promtool(tmp_path, series, {alerts: drifting})


def test_the_rules_and_the_json_give_the_same_estimates(tmp_path):
    common = {
        "accuracy": 0.92,
        "squared_confidence": 0.8,
        "base_spread": 2e-4,
        "spread_slope": 0.02,
    }
    estimators = itertools.cycle(
        [
            AccuracyEstimator(**common, slope=1.3),
            AccuracyEstimator(
                **common, slope=0.2, crowding_slope=0.7, class_shares=(0.5, 0.3, 0.2)
            ),
            AccuracyEstimator(
                **common, slope=0.9, crowding_slope=0.4, class_shares=(0.1, 0.1, 0.8)
            ),
        ]
    )
    series, estimates = {}, []
    grid = itertools.product([14, 29, 30, 230, 250_000], [0.02, 0.5, 0.8, 0.99], [1, 7.5])
    for number, (images, mean, burst) in enumerate(grid):
        version = f'model="m",version="{number}"'
        by_source = {"": Counts(images, 0, 0.75 * images), "a": Counts(images, 0, mean * images)}
        by_source[""].classes = Counter({0: images // 2, 1: images - images // 2})
        by_source["a"].classes = Counter({0: images // 4, 2: images - images // 4})
        heads = {
            head: Baseline(0.06, next(estimators)) for head in ["", "a"][: 1 + number // 2 % 2]
        }
        if len(heads) == 2:
            changes = {"accuracy": 0.8, "squared_confidence": 0.7, "spread_slope": 0.05}
            heads["a"] = Baseline(0.06, heads["a"].estimator.model_copy(update=changes))
            by_source["b"] = Counts(9, 0, 4.0, classes=Counter({1: 9}))
        for replica in (0, 1):
            own = f'{version},instance="{replica}"'
            series[f"laplace_serve_drift_burst_images{{{own}}}"] = f"{burst}+0x4"
            for head, baseline in heads.items():
                constants, prefix = dict(baseline.estimator), "laplace_serve_accuracy_estimator"
                for index, share in enumerate(constants.pop("class_shares")):
                    labels = f'{own}{of(head)},class_index="{index}"'
                    series[f"{prefix}_class_share{{{labels}}}"] = f"{share}+0x4"
                for name, value in constants.items():
                    series[f"{prefix}_{name}{{{own}{of(head)}}}"] = f"{value}+0x4"
            for source, counts in (by_source | {"idle": Counts()}).items():
                labels = own + f',source="{source}"' * bool(source)
                estimator = heads[head := source if source in heads else ""].estimator
                for index in range(len(estimator.class_shares)):
                    each = f'{labels}{of(head)},class_index="{index}"'
                    name = f"accuracy_estimator_predictions_total{{{each}}}"
                    rise = (counts.classes[index] + replica) // 2
                    series[f"laplace_serve_{name}"] = f"7 7 {7 + rise}+0x2"
                for name, rise in {
                    f'predictions_total{{{labels},traffic="live"}}': (counts.images + replica) // 2,
                    f"squared_confidence_total{{{labels}{of(head)}}}": counts.squared_confidence
                    / 2,
                }.items():
                    series[f"laplace_serve_{name}"] = f"7 7 {7 + rise}+0x2"
        overall, sources = judged_by(heads, by_source, burst)
        if burst == 1:
            estimator = heads.get("a", heads[""]).estimator
            direct = estimator.estimate(images, mean * images, by_source["a"].classes)
            assert sources["a"].estimated_accuracy == direct
        for scope, each in (
            ('scope="model"', overall),
            ('scope="source",source="a"', sources["a"]),
        ):
            if estimate := each.estimated_accuracy:
                estimates.append(estimate)
                for name, value in estimate.items():
                    series[f"json_{name}{{{version},{scope}}}"] = f"{value!r}+0x4"
    assert {0, 1} < {each["value"] for each in estimates}
    assert 30 < len(estimates) < 70

    expected = {}
    for name in ("value", "low", "high"):
        rule = f"scope:laplace_serve_estimated_accuracy:{name}5m"
        for expression in (rule, f"abs({rule} - json_{name}) < 1e-9"):
            expected[f"count({expression})"] = [{"value": len(estimates)}]
    check_with_promtool(tmp_path, series, expected)


def check_with_promtool(folder, series, expected):
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {"expr": expression, "eval_time": "3m", "exp_samples": samples}
            for expression, samples in expected.items()
        ],
    }
    file = folder / "test.yml"
    file.write_text(yaml.safe_dump({"rule_files": [str(SHIPPED / "rules.yml")], "tests": [test]}))
    promtool("test", "rules", file)
