"""The frame beside its baselines: what `fit` and `demo` both run."""

from __future__ import annotations

import argparse
import itertools
import math
import sys
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .. import metrics, prediction
from ..backends import choose
from ..classifier import Classifier, logits_in_chunks
from ..frame import Frame, build_frame
from ..loss.checks import default_alpha
from ..prediction.calibration import bounding_rank
from ..taxonomy import Taxonomy
from ..training import rivals
from ..training.examples import Examples
from ..training.recipe import OPTIONS, History, Recipe, default_margin, train_baseline, train_frame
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


class Trained(NamedTuple):
    model: nn.Module  # whose logits are divided by the temperature already
    temperature: float
    collapse: History


class Comparison:
    """Trains each loss, and keeps the first seed's results. `report` is what --json prints.

    Settings and temperatures come from training on `tuning` and scoring on `validation`. The reported
    models train on `final`, and are scored on `scored`: the test rows, if there are any.
    """

    classifier: Classifier  # the frame's model
    collapse: History  # its diagnostics for each epoch, where they are tracked

    def __init__(
        self,
        taxonomy: Taxonomy,
        args: argparse.Namespace,
        train: Examples,
        validation: Examples | float,
        test: Examples | None,
        calibration: Examples | float | None,
        track_collapse: bool = False,
    ) -> None:
        """Refuses all that can be refused before any training. A number is a share of `train`."""
        self.taxonomy, self.args, self.track_collapse = taxonomy, args, track_collapse
        self.grids = _grids(taxonomy, args)
        self.frames = {(gamma, args.seed[0]): self._build(gamma, args.seed[0]) for gamma in args.gamma}
        if isinstance(calibration, float):
            train, calibration = train.split(calibration)
        self.calibration, self.accuracies = calibration, args.accuracy or [DEFAULT_ACCURACY]
        if calibration is not None:
            bounding_rank(max(self.accuracies), len(calibration.labels))  # refuses too few rows
        elif args.accuracy:
            raise ValueError("--accuracy needs rows to calibrate on: pass --calibration, such as 0.1")

        count = taxonomy.num_classes
        self.recipe = Recipe.suited_to(train, count, **{name: getattr(args, name) for name in OPTIONS})
        self.temperature = args.temperature
        if self.temperature is None and test is not None and len(train.labels) < LEAST_ROWS:
            self.temperature = 1.0
        if isinstance(validation, Examples):
            self.tuning, self.validation = train, validation
        elif test is None or any(map(self._is_tuned, self.grids)):
            self.tuning, self.validation = train.split(validation)
        self.final = self.tuning if test is None else train
        self.scored = self._scorable(self.validation if test is None else test)

        self.predicted: dict[str, Tensor] = {}  # by each loss's model, for the scored rows
        settings = {
            "draws": args.draws,
            "num_classes": count,
            "train_rows": len(self.final.labels),
            "ancestor_rows": int((self.final.labels >= count).sum()),
            "scored_rows": len(self.scored.labels),
            "scored_on": "validation" if test is None else "test",
            "calibration_rows": 0 if calibration is None else len(calibration.labels),
            "select": args.select,
            "method": args.method,
            "backend": choose("auto", torch.device(args.device), torch.float32, args.method != "tree"),
            "seeds": args.seed,
            **{name: getattr(self.recipe, name) for name in OPTIONS},
        }
        self.report: dict[str, Any] = {
            "settings": settings,
            "confidence": {},
            "answers": [],
            "sweep": [],
            "rival_sweeps": {},
            "runs": [{"seed": seed} for seed in args.seed],
        }

    def run(self) -> None:
        steps = sum(self.recipe.steps(rows) for name in self.grids for rows in self._trainings(name))
        pace = {} if sys.stderr.isatty() else {"mininterval": 10, "maxinterval": 600}  # a log keeps all lines
        with tqdm(total=steps, unit="step", leave=False, disable=self.args.quiet, **pace) as self.bar:
            for name in self.grids:
                self._contest(name)
        if self.calibration is not None:
            self.classifier.calibrate(self.calibration.features, self.calibration.labels)
            for size, curve in self.answers(self.accuracies).items():
                for values in torch.stack(curve, 1).tolist():
                    answer = dict(zip(("stated", "reached", "specificity"), values))
                    self.report["answers"].append({"max_nodes": size, **answer})

    def answers(self, accuracies: list[float]) -> dict[int | None, metrics.Curve]:
        """What the calibrated model reaches on the scored rows, for each `max_nodes` that a report shows."""
        model, scored, curves = self.classifier, self.scored, {}
        stated = torch.tensor(sorted(accuracies), dtype=torch.float64)
        for size in (1, 3, None) if self.taxonomy.is_tree else (None,):
            calibration, totals = model.calibration(accuracies[0], size), stated.new_zeros(2, len(stated))
            for rows, logits in logits_in_chunks(model, scored.features, self.taxonomy.num_classes):
                _, *shares = metrics.calibration_curve(calibration, logits, scored.labels[rows], accuracies)
                totals += len(logits) * torch.stack(shares).cpu()
            curves[size] = metrics.Curve(stated, *totals / len(scored.labels))
        return curves

    def _build(self, gamma: float, seed: int) -> Frame:
        return build_frame(
            self.taxonomy, gamma=gamma, method=self.args.method, seed=seed, device=self.args.device
        )

    def _scorable(self, examples: Examples) -> Examples:
        if not len((known := examples.of_classes(self.taxonomy.num_classes)).labels):
            raise ValueError("every row to score has an ancestor label, but the scores need classes")
        return known

    def _is_tuned(self, name: str) -> bool:
        return len(self.grids[name]) > 1 or self.temperature is None

    def _trainings(self, name: str) -> list[Examples]:
        """The rows of each model that `_contest` trains."""
        finals = [self.final for _ in self.args.seed]
        if not self._is_tuned(name):
            return finals
        if self.tuning is self.final:  # the best setting's model serves for the first seed
            finals = finals[1:]
        return [self.tuning for _ in self.grids[name]] + finals

    def _contest(self, name: str) -> None:
        """Choose a setting and a temperature with the first seed, and then train with every seed."""
        setting, winner = self._tune(name) if self._is_tuned(name) else (self.grids[name][0], None)
        temperature = self.temperature if winner is None else winner.temperature
        runs, confidences = self.report["runs"], []
        for run in runs:
            if run is runs[0] and winner is not None and self.tuning is self.final:
                trained = winner
            else:
                trained = self._train(name, setting, run["seed"], self.final, temperature)
            scores, confidence, predicted = self._score(name, trained.model, self.scored)
            run.update(scores)
            confidences.append(confidence)
            self.predicted.setdefault(name, predicted)
            if run is runs[0] and isinstance(trained.model, Classifier):
                self.classifier, self.collapse = trained.model, trained.collapse
                self.report["settings"]["temperature"] = trained.temperature
        for key in scores:
            self.report[key] = {metric: fmean(run[key][metric] for run in runs) for metric in METRICS}
        self.report["confidence"][name] = fmean(confidences)
        self.report["settings"] |= setting

    def _tune(self, name: str) -> tuple[Setting, Trained]:
        scored, select, sweep = self._scorable(self.validation), self.args.select, []
        least = math.inf
        for setting in self.grids[name]:
            trained = self._train(name, setting, self.args.seed[0], self.tuning, self.temperature)
            scores, _, _ = self._score(name, trained.model, scored)
            sweep.append(setting | scores)
            cost = -scores[name][select] if select == "top1" else scores[name][select]
            if cost < least:
                least, best = cost, (setting, trained)
        if len(sweep) > 1 and name == "frame":
            self.report["sweep"] = sweep
        elif len(sweep) > 1:
            self.report["rival_sweeps"][name] = sweep
        return best

    def _train(
        self, name: str, setting: Setting, seed: int, rows: Examples, temperature: float | None
    ) -> Trained:
        """With no `temperature`, it is fitted on the validation rows."""
        self.bar.set_description(f"{TITLES[name]}, {describe({**setting, 'seed': seed})}")
        collapse: History = []
        model: nn.Module
        if name == "frame":
            options: dict[str, Any] = {**setting, "draws": self.args.draws}
            gamma = options.pop("gamma")
            frame = self.frames.get((gamma, seed)) or self._build(gamma, seed)
            tracked = self.track_collapse and seed == self.args.seed[0] and rows is self.final
            model = train_frame(
                rows, frame, options, self.recipe, seed, self.bar, collapse if tracked else None
            )
        else:
            model = train_baseline(rows, self.taxonomy, BASELINES[name], setting, self.recipe, seed, self.bar)
        if temperature is None:
            temperature = temperature_of(model, rows, self.validation, self.taxonomy)
        apply_temperature(model, temperature)
        return Trained(model, temperature, collapse)

    def _score(self, name: str, model: nn.Module, rows: Examples) -> tuple[dict[str, Scores], float, Tensor]:
        """The scores as they are and re-ranked, the mean confidence, and the label given to each row."""
        taxonomy, best, safest, scores = self.taxonomy, [], [], {}
        for _, logits in logits_in_chunks(model, rows.features, taxonomy.num_classes):
            best.append(prediction.top_k(logits, taxonomy, RANKED))
            safest.append(prediction.rerank(logits, taxonomy, RANKED))
        for key, chunks in {name: best, f"{name}_reranked": safest}.items():
            ranking = torch.cat([each.labels for each in chunks]).cpu()
            scores[key] = metrics.summary(ranking, rows.labels, taxonomy)
            scores[key]["top1"] *= 100
        confidence = 100 * float(torch.cat([each.probabilities[:, 0] for each in best]).mean())
        return scores, confidence, torch.cat([each.labels[:, 0] for each in best]).cpu()


def _grids(taxonomy: Taxonomy, args: argparse.Namespace) -> dict[str, list[Setting]]:
    """The settings to choose among, for each loss."""
    if args.draws and any(args.margin or ()):
        raise ValueError("--margin needs the exact gradient, and does not go with --draws")
    alphas = args.alpha or [default_alpha(taxonomy.num_classes)]
    margins = args.margin or [default_margin(taxonomy.num_classes, args.draws)]
    triples = itertools.product(args.gamma, alphas, margins)
    grids: dict[str, list[Setting]] = {
        "frame": [{"gamma": gamma, "alpha": alpha, "margin": margin} for gamma, alpha, margin in triples],
        "cross_entropy": [{}],
    }
    if args.compare:
        if not taxonomy.is_tree:
            raise ValueError("the rivals of --compare need a tree, and no tree gives these distances")
        grids["hxe"] = [{"hxe_alpha": alpha} for alpha in args.hxe_alpha]
        grids["soft_labels"] = [{"soft_beta": beta} for beta in args.soft_beta]
        grids["conditional"] = [{}]
    return grids
