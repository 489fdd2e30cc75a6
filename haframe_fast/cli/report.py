"""The report of `fit` and `demo`, as tables."""

from __future__ import annotations

from typing import Any

METRICS = ("top1", "severity", "distance@1", "distance@5", "distance@20")
TITLES = {
    "frame": "frame",
    "cross_entropy": "cross-entropy",
    "hxe": "HXE",
    "soft_labels": "soft labels",
    "conditional": "conditional softmax",
}
Scores = dict[str, float]


def format_report(report: dict[str, Any]) -> str:
    settings, lines = report["settings"], []
    for name, sweep in {"frame": report["sweep"], **report["rival_sweeps"]}.items():
        if sweep:
            lines += [*_sweep_table(name, sweep, settings), ""]
    if settings["ancestor_rows"]:
        lines.append(
            f"{settings['ancestor_rows']:,} training rows have ancestor labels. No such row is scored."
        )
    loss = {name: settings[name] for name in ("gamma", "alpha", "margin")}
    seeds = f", mean of {len(settings['seeds'])} seeds" if len(settings["seeds"]) > 1 else ""
    plain = {title: report[name] for name, title in TITLES.items() if name in report}
    reranked = {f"{TITLES[name]}, re-ranked": report[f"{name}_reranked"] for name in TITLES if name in report}
    lines += [
        "{num_classes:,} classes, {train_rows:,} training rows, {head} head, {method} frame, "
        "back end {backend!r}".format(**settings),
        describe(loss),
        f"On {settings['scored_rows']:,} {settings['scored_on']} rows{seeds}:",
        *_table(plain | reranked),
        f"At a temperature of {settings['temperature']:.2f}, the frame's mean confidence is "
        f"{report['confidence']['frame']:.2f}%.",
    ]
    if report["answers"]:
        lines += ["", f"Answers, calibrated on {settings['calibration_rows']:,} other rows:"]
        lines.append(f"{'':16}{'stated %':>13}{'reached %':>13}{'specificity':>13}")
    for entry in report["answers"]:
        stated, reached = 100 * entry["stated"], 100 * entry["reached"]
        title = answer_title(entry["max_nodes"])
        lines.append(f"{title:16}{stated:13.2f}{reached:13.2f}{entry['specificity']:13.3f}")
    return "\n".join(lines)


def describe(setting: dict[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:g}" for name, value in setting.items())


def answer_title(max_nodes: int | None) -> str:
    return {1: "one node", None: "a set of classes"}.get(max_nodes, f"up to {max_nodes} nodes")


def _sweep_table(name: str, sweep: list[dict[str, Any]], settings: dict[str, Any]) -> list[str]:
    varied = [key for key in sweep[0] if key in settings and len({entry[key] for entry in sweep}) > 1]
    rows = {}
    for entry in sweep:
        mark = " *" if all(entry[key] == settings[key] for key in varied) else ""
        rows[describe({key: entry[key] for key in varied}) + mark] = entry[name]
    return [
        f"Sweep for {TITLES[name]} on the validation rows (* has the best {settings['select']}):",
        *_table(rows),
    ]


def _table(rows: dict[str, Scores]) -> list[str]:
    width = max(map(len, rows))
    lines = [" " * width + "".join(f"{title:>13}" for title in ("top-1 %", *METRICS[1:]))]
    for title, scores in rows.items():
        cells = (f"{scores[metric]:13.{2 if metric == 'top1' else 3}f}" for metric in METRICS)
        lines.append(title.ljust(width) + "".join(cells))
    return lines
