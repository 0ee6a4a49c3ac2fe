import threading
from concurrent.futures import ThreadPoolExecutor

from laplace_serve.models.engines.base import AdaptiveEngine


class Named:
    """Answers with its name, after doing what it is given."""

    device, precision = "cpu", "float32"

    def __init__(self, name):
        self.name = name

    def run(self, work):
        work()
        return self.name


def test_only_a_call_that_has_the_machine_to_itself_takes_all_cores():
    engine = AdaptiveEngine(Named("one"), Named("all"))
    other_model = AdaptiveEngine(Named("one"), Named("all"))
    engine.run(lambda: None)  # Earlier tests may have ended on an overlap.
    assert [engine.run(lambda: None) for _ in range(2)] == ["all", "all"]

    started, release = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(other_model.run, lambda: started.set() or release.wait(60))
        assert started.wait(60)
        assert engine.run(lambda: None) == "one"
        release.set()
    assert [engine.run(lambda: None) for _ in range(2)] == ["one", "all"]
