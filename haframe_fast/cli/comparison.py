"""The frame beside its baselines: what `fit` and `demo` both run."""

from __future__ import annotations

import argparse
import itertools
import sys
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .. import metrics, prediction
from ..backends import choose
from ..classifier import Classifier, logits_in_chunks
from ..frame import Frame, build_frame
from ..heads import Head
from ..loss.checks import default_alpha
from ..prediction.calibration import bounding_rank
from ..taxonomy import Taxonomy
from ..training import rivals
from ..training.examples import Examples
from ..training.recipe import OPTIONS, Recipe, default_margin, train_baseline, train_frame
from ..training.temperature import LEAST_ROWS, apply_temperature, temperature_of
from .report import METRICS, TITLES, Scores, describe

BASELINES = {
    "cross_entropy": rivals.CrossEntropy,
    "hxe": rivals.HXE,
    "soft_labels": rivals.SoftLabels,
    "conditional": rivals.ConditionalSoftmax,
}
RANKED = 20
DEFAULT_ACCURACY = 0.95
Setting = dict[str, float]


@dataclass
class Run:
    """A trained model, its scores, and the label it gave each row."""

    model: nn.Module
    temperature: float
    plain: Scores
    reranked: Scores
    confidence: float
    predicted: Tensor
    collapse: list[dict[str, float]]


@dataclass
class Entry:
    """What came of one loss: its chosen setting, the first seed's run, and each seed's results."""

    setting: Setting
    first: Run | None = None
    sweep: list[dict[str, Any]] = field(default_factory=list)
    scores: list[dict[str, Scores]] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)


@dataclass
class Outcome:
    """`report` is what --json prints. The runs are those of the first seed, on the rows `scored`."""

    report: dict[str, Any]
    runs: dict[str, Run]
    scored: Examples

    @property
    def classifier(self) -> Classifier:
        model = self.runs["frame"].model
        assert isinstance(model, Classifier)
        return model

    def answers(self, max_nodes: int | None, accuracies: list[float]) -> metrics.Curve:
        """What the calibrated model reaches on the scored rows."""
        model, scored = self.classifier, self.scored
        calibration, totals = (
            model.calibration(accuracies[0], max_nodes),
            torch.zeros(3, len(accuracies)).double(),
        )
        for rows, logits in logits_in_chunks(model, scored.features, model.frame.num_classes):
            curve = metrics.calibration_curve(
                calibration, logits, scored.labels[rows].to(logits.device), accuracies
            )
            totals += len(logits) * torch.stack(curve).cpu()
        stated = torch.tensor(sorted(accuracies), dtype=torch.float64)
        return metrics.Curve(stated, *totals[1:] / len(scored.labels))


class Comparison:
    def __init__(self, taxonomy: Taxonomy, args: argparse.Namespace, *, track_collapse: bool = False) -> None:
        self.taxonomy, self.args, self.track_collapse = taxonomy, args, track_collapse
        self.grids: dict[str, list[Setting]] = {"frame": self._frame_grid(), "cross_entropy": [{}]}
        if args.compare:
            if not taxonomy.is_tree:
                raise ValueError("the rivals of --compare need a tree, and no tree gives these distances")
            self.grids["hxe"] = [{"hxe_alpha": alpha} for alpha in args.hxe_alpha]
            self.grids["soft_labels"] = [{"soft_beta": beta} for beta in args.soft_beta]
            self.grids["conditional"] = [{}]
        # Built first, so that a gamma with no frame fails before any training.
        self.frames = {(gamma, args.seed[0]): self._build(gamma, args.seed[0]) for gamma in args.gamma}

    def _frame_grid(self) -> list[Setting]:
        args, count = self.args, self.taxonomy.num_classes
        if args.draws and any(args.margin or ()):
            raise ValueError("--margin needs the exact gradient, and does not go with --draws")
        alphas, margins = (
            args.alpha or [default_alpha(count)],
            args.margin or [default_margin(count, args.draws)],
        )
        return [
            {"gamma": gamma, "alpha": alpha, "margin": margin}
            for gamma, alpha, margin in itertools.product(args.gamma, alphas, margins)
        ]

    def _build(self, gamma: float, seed: int) -> Frame:
        return build_frame(
            self.taxonomy, gamma=gamma, method=self.args.method, seed=seed, device=self.args.device
        )

    def run(
        self,
        train: Examples,
        validation: Examples | float,
        test: Examples | None,
        calibration: Examples | float | None = None,
    ) -> Outcome:
        """Choose on `validation`, and score on `test` if there is one. A number is a share of `train`."""
        if isinstance(calibration, float):
            train, calibration = train.split(calibration)
        accuracies = self._accuracies(calibration)
        self._lay_out(train, validation, test)
        steps = sum(self.recipe.steps(rows) for name in self.grids for rows in self._trainings(name))
        pace = {} if sys.stderr.isatty() else {"mininterval": 10, "maxinterval": 600}  # a log keeps all lines
        with tqdm(total=steps, unit="step", leave=False, disable=self.args.quiet, **pace) as self.bar:
            entries = {name: self.contest(name) for name in self.grids}

        runs = {name: entry.first for name, entry in entries.items() if entry.first is not None}
        outcome = Outcome(self._report(entries), runs, self.scored)
        outcome.report["settings"] |= {
            "temperature": runs["frame"].temperature,
            "scored_on": "validation" if test is None else "test",
            "calibration_rows": 0 if calibration is None else len(calibration.labels),
        }
        if calibration is not None:
            outcome.classifier.calibrate(calibration.features, calibration.labels)
            for size in answer_sizes(self.taxonomy):
                for values in torch.stack(outcome.answers(size, accuracies), 1).tolist():
                    answer = dict(zip(("stated", "reached", "specificity"), values))
                    outcome.report["answers"].append({"max_nodes": size, **answer})
        return outcome

    def _accuracies(self, calibration: Examples | None) -> list[float]:
        if calibration is None:
            if self.args.accuracy:
                raise ValueError("--accuracy needs rows to calibrate on: pass --calibration, such as 0.1")
            return []
        accuracies = self.args.accuracy or [DEFAULT_ACCURACY]
        bounding_rank(max(accuracies), len(calibration.labels))  # refuses too few rows, before any training
        return accuracies

    def _lay_out(self, train: Examples, validation: Examples | float, test: Examples | None) -> None:
        """Settings and temperatures come from training on `tuning` and scoring on `validation`.

        The reported models train on `final`, and are scored on `scored`.
        """
        options = {name: getattr(self.args, name) for name in OPTIONS}
        self.recipe = Recipe.suited_to(train, self.taxonomy.num_classes, **options)
        self.temperature = self.args.temperature
        if self.temperature is None and test is not None and len(train.labels) < LEAST_ROWS:
            self.temperature = 1.0
        if isinstance(validation, Examples):
            self.tuning, self.validation = train, validation
        elif test is None or any(map(self._is_tuned, self.grids)):
            self.tuning, self.validation = train.split(validation)
        self.final = self.tuning if test is None else train
        self.scored = self._scorable(self.validation if test is None else test)

    def _scorable(self, examples: Examples) -> Examples:
        if not len((known := examples.of_classes(self.taxonomy.num_classes)).labels):
            raise ValueError("every row to score has an ancestor label, but the scores need classes")
        return known

    def _is_tuned(self, name: str) -> bool:
        return len(self.grids[name]) > 1 or self.temperature is None

    def _trainings(self, name: str) -> list[Examples]:
        """The rows of each model that `contest` trains."""
        finals = [self.final] * len(self.args.seed)
        if not self._is_tuned(name):
            return finals
        return [self.tuning] * len(self.grids[name]) + (finals[1:] if self.tuning is self.final else finals)

    def contest(self, name: str) -> Entry:
        """Choose a setting and a temperature with the first seed, and then train with every seed."""
        entry, winner = self._tune(name) if self._is_tuned(name) else (Entry(self.grids[name][0]), None)
        temperature = self.temperature if winner is None else winner.temperature
        for seed in self.args.seed:
            if entry.first is None and winner is not None and self.tuning is self.final:
                run = self._score(winner.model, winner.temperature, self.scored, winner.collapse)
            else:
                run = self._run(name, entry.setting, seed, self.final, self.scored, temperature)
            entry.first = entry.first or run
            entry.scores.append({name: run.plain, f"{name}_reranked": run.reranked})
            entry.confidences.append(run.confidence)
        return entry

    def _tune(self, name: str) -> tuple[Entry, Run]:
        grid, select, sweep = self.grids[name], self.args.select, []
        sign, best = -1 if select == "top1" else 1, None
        for setting in grid:
            scored = self._scorable(self.validation)
            run = self._run(name, setting, self.args.seed[0], self.tuning, scored, self.temperature)
            sweep.append({**setting, name: run.plain, f"{name}_reranked": run.reranked})
            if best is None or sign * run.plain[select] < sign * best.plain[select]:
                best, chosen = run, setting
        assert best is not None
        return Entry(chosen, sweep=sweep if len(grid) > 1 else []), best

    def _run(
        self,
        name: str,
        setting: Setting,
        seed: int,
        train: Examples,
        scored: Examples,
        temperature: float | None,
    ) -> Run:
        """With no `temperature`, it is fitted on the validation rows."""
        self.bar.set_description(f"{TITLES[name]}, {describe({**setting, 'seed': seed})}")
        collapse: list[dict[str, float]] = []

        def baseline(head: Head) -> nn.Module:
            return BASELINES[name](head, self.taxonomy, *setting.values())

        model: nn.Module
        if name == "frame":
            options: dict[str, Any] = {**setting, "draws": self.args.draws}
            gamma = options.pop("gamma")
            frame = self.frames.get((gamma, seed)) or self._build(gamma, seed)
            tracked = self.track_collapse and seed == self.args.seed[0] and train is self.final
            model = train_frame(
                train, frame, options, self.recipe, seed, self.bar, collapse if tracked else None
            )
        else:
            model = train_baseline(train, self.taxonomy.num_classes, baseline, self.recipe, seed, self.bar)
        if temperature is None:
            temperature = temperature_of(model, train, self.validation, self.taxonomy)
        apply_temperature(model, temperature)
        return self._score(model, temperature, scored, collapse)

    def _score(
        self, model: nn.Module, temperature: float, examples: Examples, collapse: list[dict[str, float]]
    ) -> Run:
        taxonomy, best, safest = self.taxonomy, [], []
        for _, logits in logits_in_chunks(model, examples.features, taxonomy.num_classes):
            best.append(prediction.top_k(logits, taxonomy, RANKED))
            safest.append(prediction.rerank(logits, taxonomy, RANKED))
        rankings = [torch.cat([chunk.labels for chunk in chunks]).cpu() for chunks in (best, safest)]
        plain, reranked = (metrics.summary(ranking, examples.labels, taxonomy) for ranking in rankings)
        for scores in (plain, reranked):
            scores["top1"] *= 100
        confidence = 100 * float(torch.cat([chunk.probabilities[:, 0] for chunk in best]).mean())
        return Run(model, temperature, plain, reranked, confidence, rankings[0][:, 0], collapse)

    def _report(self, entries: dict[str, Entry]) -> dict[str, Any]:
        args, count = self.args, self.taxonomy.num_classes
        runs: list[dict[str, Any]] = [{"seed": seed} for seed in args.seed]
        settings: dict[str, Any] = {}
        for entry in entries.values():
            settings |= entry.setting
            for run, scores in zip(runs, entry.scores):
                run |= scores
        models = [key for key in runs[0] if key != "seed"]
        settings |= {
            "draws": args.draws,
            "num_classes": count,
            "train_rows": len(self.final.labels),
            "ancestor_rows": int((self.final.labels >= count).sum()),
            "scored_rows": len(self.scored.labels),
            "select": args.select,
            "method": args.method,
            "backend": choose("auto", torch.device(args.device), torch.float32, args.method != "tree"),
            "seeds": args.seed,
            **{name: getattr(self.recipe, name) for name in OPTIONS},
        }
        return {
            **{
                key: {metric: fmean(run[key][metric] for run in runs) for metric in METRICS} for key in models
            },
            "confidence": {name: fmean(entry.confidences) for name, entry in entries.items()},
            "answers": [],
            "settings": settings,
            "sweep": entries["frame"].sweep,
            "rival_sweeps": {
                name: entry.sweep for name, entry in entries.items() if name != "frame" and entry.sweep
            },
            "runs": runs,
        }


def answer_sizes(taxonomy: Taxonomy) -> tuple[int | None, ...]:
    """The `max_nodes` that a report shows."""
    return (1, 3, None) if taxonomy.is_tree else (None,)
