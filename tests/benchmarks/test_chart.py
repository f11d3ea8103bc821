"""The chart and the tables that are made from a bench.json."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
STAMP = {"generator": "kernlane", "format": 1}


def row(name, ours, **peers):
    peers = {peer: {"microseconds": time} for peer, time in peers.items()}
    return {"name": name, "ours": {"microseconds": ours}, "peers": peers}


def bench(*rows):
    return json.dumps(STAMP | {"gpu": "H100 <&>", "versions": {"torch": "2.11"}, "rows": rows})


@pytest.fixture
def chart(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    from benchmarks.chart import main

    def draw(text, name="speed.svg"):
        (tmp_path / "bench.json").write_text(text)
        main([str(tmp_path / "bench.json"), str(tmp_path / name)])
        return (tmp_path / name).read_bytes()

    return draw


def test_each_bar_is_the_speed_up_over_the_fastest_peer(chart):
    text = bench(row("NSA a", 10, FLA=60, SDPA=5), row("NSA b", 10, FLA=10), row("VDN", 10, FLA=30, SDPA=40))
    svg = ElementTree.fromstring(chart(text))
    rows = svg.findall("{*}g")
    labels = [["".join(label.itertext()) for label in row.findall("{*}text")] for row in rows]
    assert labels == [["NSA a", "0.50× SDPA"], ["NSA b", "1.00× FLA"], ["VDN", "3.00× FLA"]]

    bars = [row.find("{*}rect") for row in rows]
    par = float(svg.find("{*}path[@class='par']").get("d")[1:].split()[0]) - float(bars[0].get("x"))
    assert [float(bar.get("width")) / par for bar in bars] == pytest.approx([0.5, 1, 3], rel=0.01)
    assert [bar.get("class") for bar in bars] == ["loss", "win", "win"]
    first, second, third = (float(row.get("transform").split()[1][:-1]) for row in rows)
    assert 0 < second - first < third - second, "a new family starts after a gap"
    assert chart(text) == chart(text)


def test_names_stay_text(chart):
    svg = ElementTree.fromstring(chart(bench(row("<b>{{ 1 }}\x00", 1, **{"</text>&": 2}))))
    assert {"<b>{{ 1 }}\\x00", "</text>&", "H100 <&>, torch 2.11"} <= set(svg.itertext())


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("{", "speed.svg", "is not valid JSON"),
        (bench(), "speed.svg", "has no rows"),
        (bench(row("a", 1)), "speed.svg", "'a' has no peer"),
        (bench(row("a", 0, FLA=1)), "speed.svg", "above 0"),
        (bench({"name": "a", "error": "wrong"}), "speed.svg", "'a' failed its check"),
        (bench(row("a", 1, FLA=1)), "bench.json", "does not end in .svg"),
        (bench(row("a", 1, FLA=1)), "bench.json/speed.svg", "File exists"),
    ],
    ids=["damaged", "empty", "no peer", "no time", "failed row", "onto the input", "no folder"],
)
def test_bad_input_gets_one_line_and_changes_no_file(chart, tmp_path, capsys, text, name, message):
    with pytest.raises(SystemExit, match="2"):
        chart(text, name)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


@pytest.fixture
def figures(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    monkeypatch.chdir(tmp_path)
    from benchmarks.figures import main

    pages = tmp_path / "README.md", tmp_path / "docs/kernels/benchmarks.md"
    pages[1].parent.mkdir(parents=True)
    for page, marker in zip(pages, ["rows and losses: VDN", "rows: VDN|KDA"], strict=True):
        page.write_text(f"Before.\n<!-- {marker} -->\nold\n<!-- end of rows -->\nAfter.\n")

    def rewrite(*rows):
        Path("bench.json").write_text(bench(*rows).replace("H100 <&>", "NVIDIA H100 80GB HBM3"))
        main(["bench.json"])
        return [page.read_text().splitlines()[4:-2] for page in pages]

    return rewrite


def test_the_tables_take_the_fastest_peer_of_any_run_and_show_each_loss(figures):
    rows = row("VDN, 77 matrices", 28, torch=265), row("KDA lost", 10, FLA=5), row("KDA alone", 1)
    readme, page = figures(*rows, row("KDA decode, 1 request", 5, FLA=20))
    assert readme == [
        "| VDN, 77 matrices | 0.0 | 28.0 | SGLang 56.0 | 2.00× |",
        "| KDA lost | 0.0 | 10.0 | FLA 5.0 | **0.50×** |",
    ]
    assert page[0] == f"{readme[0]} torch 265 |"
    assert "none measured" in page[2]
    assert re.findall(r"FLA ([\d.]+)", page[3]) == ["20.0"], "this run's time replaces the earlier one"
    assert "2.00× SGLang" in "".join(ElementTree.parse("docs/kernels/speed.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([row("VDN", 1, a=1), row("NSA", 2, a=1)], "takes the row 'NSA'"),
        ([row("VDN", 1, a=1), {"name": "KDA", "error": "wrong"}], "KDA: wrong"),
        ([row("KDA", 1, a=1)], "no row matches 'VDN'"),
    ],
)
def test_no_row_is_left_out_in_silence(figures, capsys, rows, message):
    with pytest.raises(SystemExit, match="2"):
        figures(*rows)
    assert message in capsys.readouterr().err
    assert "\nold\n" in Path("docs/kernels/benchmarks.md").read_text()
