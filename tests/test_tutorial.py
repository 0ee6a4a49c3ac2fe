"""The tutorial's commands, run as written, with the toy model and its stripes for the user's."""

import copy
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from support.command import COMMAND
from support.server import running_server
from support.toy import CLASSES, PREPROCESSING, toy_images, toy_logits, toy_model

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.S | re.M)


def imagenet_toy():
    """The toy model, for inputs with ImageNet's normalisation in place of its own."""
    model = copy.deepcopy(toy_model())
    mean, std = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    own_mean, own_std = PREPROCESSING["mean"], PREPROCESSING["std"]
    for name, value in {"scale": std / own_std, "shift": (mean - own_mean) / own_std}.items():
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    model.graph.input[0].name = "image"
    steps = [
        helper.make_node("Mul", ["image", "scale"], ["scaled"]),
        helper.make_node("Add", ["scaled", "shift"], ["shifted"]),
        # Else it reads dim images worse than chance, and their labels would look mixed up.
        helper.make_node("GlobalAveragePool", ["shifted"], ["level"]),
        helper.make_node("Sub", ["shifted", "level"], ["input"]),
    ]
    for at, node in enumerate(steps):
        model.graph.node.insert(at, node)
    return model


def write_stand_ins(folder):
    """The user's model, and the files that the demo, which is slow, would leave for unpack.py."""
    onnx.save(imagenet_toy(), folder / "model.onnx")
    (folder / "laplace-demo").mkdir()
    for seed, part in enumerate(("train", "val", "test")):
        images, _ = toy_images(500 if part == "val" else 300, seed)
        # The toy's own labels are too noisy for the page's error budget.
        labels = toy_logits(images).argmax(axis=1)
        labels[1::50] = (labels[1::50] + 1) % len(CLASSES)
        np.savez(folder / f"laplace-demo/{part}.npz", images=images, labels=labels, classes=CLASSES)


def shell(command, address="localhost:8000"):
    """What a command prints. It and the page's scripts find the server at `address`."""
    for script in blocks("python"):
        name = script.splitlines()[0].removeprefix("# ")
        Path(name).write_text(script.replace("localhost:8000", address))
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", command.replace("localhost:8000", address)],
        env=os.environ | {"PATH": f"{COMMAND.parent}:{os.environ['PATH']}", "no_proxy": "*"},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def missing_fields(shown, real):
    """The keys of the page's example that a real reply lacks. Reasons depend on the images."""
    missing = [key for key in shown if key not in real]
    for key in shown.keys() & real.keys() - {"ood_reasons"}:
        if isinstance(shown[key], dict):
            missing += missing_fields(shown[key], real[key])
    return missing


def check_fit(printed):
    def words(text):
        return [
            re.sub(r"[\d.%]+|none can be proven", "", line).split() for line in text.splitlines()
        ]

    assert all(line in words(printed) for line in words(blocks("text")[0]))
    before, after = re.findall(r"^(?:before \(softmax\)|after) +(\S+)", printed, re.M)
    assert before == after
    assert "The flag fires on 5% of" in printed


def check_report():
    report = Path("review/report.html").read_text("utf-8")
    sections = re.findall(r"^\| (.*?) \|", PAGE.split("| Section |")[1].split("\n\n")[0], re.M)
    assert sections
    assert [title for title in sections if f"<h2>{title}</h2>" not in report] == []
    metrics = json.loads(Path("review/metrics.json").read_text("utf-8"))
    assert [gate["passed"] for gate in metrics["gates"]] == [True]
    assert metrics["decision"]["errors"]["value"] <= 0.05
    low, high = metrics["flag"]["rate"]["interval"]
    promised_low, promised_high = metrics["flag"]["promised_interval"]
    assert max(low, promised_low) <= min(high, promised_high)
    assert all(metrics["built_in"][name]["flagged"]["value"] > 0.9 for name in ("noise", "blank"))


def check_drift(reply):
    shown = json.loads(blocks("json")[1])
    assert missing_fields(shown, reply) == []
    assert (reply["verdict"], reply["images"]) == (shown["verdict"], shown["images"])
    dark, normal = reply["sources"]["dark"], reply["sources"]["normal"]
    assert (dark["verdict"], normal["verdict"]) == ("drift", "no_drift")
    assert (dark["guard"], normal["guard"]) == ("source_changed", "trusted")
    assert dark["ood_reasons"]["darker"] == 100
    assert dark["estimated_accuracy"]["value"] < normal["estimated_accuracy"]["low"]


def test_the_tutorial_works_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stand_ins(tmp_path)
    # Unpacked by name, so that a command added to the page cannot go untested.
    commands = "".join(blocks("sh")).replace("\\\n", "").splitlines()
    commands, loop = commands[:11], commands[11:]
    demo, unpack, fit, fit_demo, evaluate, serve, predict, normal, accuracy, dark, drift = commands
    assert demo == "laplace-serve demo --no-serve"
    assert fit_demo.split("--data")[1] == fit.split("--data")[1]

    shell(unpack)
    check_fit(shell(fit))
    shell(evaluate)
    check_report()

    program, verb, *arguments = shlex.split(serve)
    assert (program, verb) == ("laplace-serve", "serve")
    with running_server(*arguments) as server:
        address = server.url.removeprefix("http://")
        result = json.loads(shell(predict, address))
        assert missing_fields(json.loads(blocks("json")[0]), result) == []
        assert result["label"] == CLASSES[toy_logits(toy_images(300, 2)[0][:1]).argmax()]

        lines = shell(normal, address).splitlines()
        assert len(lines) == 100
        assert sum(line.startswith("accept images/test/") for line in lines) > 50
        assert float(shell(accuracy, address).split()[-1]) > 0.9

        lines = shell(dark, address).splitlines()
        assert len(lines) == 100
        assert all(re.match(r"review \S+: (flagged|source_changed) .*darker", x) for x in lines)
        assert "source_changed" in lines[-1]
        check_drift(json.loads(shell(drift, address)))

    copy_bundle, serve, label, update, promote, repaired = loop
    shell(copy_bundle)
    with running_server(*shlex.split(serve)[2:], "--poll-interval", 1) as server:
        address = server.url.removeprefix("http://")
        assert "source_changed" in shell(label, address).splitlines()[-1]
        assert "is now a shadow" in shell(update, address)
        assert "Verdict: pass" in shell(promote, address)
        assert shell(repaired, address).count("accept images/test/") > 50
