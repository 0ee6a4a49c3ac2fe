from support.command import run


def test_the_demo_trains_fits_and_flags_what_is_not_a_digit(tmp_path):
    shown = run("demo", "--no-serve", cwd=tmp_path).stdout
    rows = {line.split()[0]: line.split() for line in shown.splitlines() if line.strip()}
    assert float(rows["after"][1].rstrip("%")) > 93
    assert (rows["digit.png"][4], rows["noise.png"][4]) == ("no", "yes")
    assert shown.rstrip().endswith("laplace-serve serve laplace-demo/bundle")
