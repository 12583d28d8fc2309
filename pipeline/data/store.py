"""Batches on disk with the source model's outputs, one file each, so that any later stage can stream them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.data.batches import SAMPLES, Batch
from pipeline.data.interface import Interface
from pipeline.data.ranges import RANGE_POINTS, Ranges
from pipeline.files import read_json, write_json
from pipeline.runtime.manifest import Array, Arrays, Range

BEHAVIOUR = "behaviour.json"
EXAMPLE = "example.npz"
_FILE_NAME = "reference.json"
_MOST_UNLABELLED = 0.1


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Save arrays in order. Their names are kept out of the archive's own, which allows fewer."""
    np.savez(path, *arrays.values(), names=np.array(list(arrays), dtype=str))


def load_arrays(path: Path) -> Arrays:
    with np.load(path, allow_pickle=False) as stored:
        return {str(name): stored[f"arr_{index}"] for index, name in enumerate(stored["names"])}


@dataclass(frozen=True)
class OutputFacts:
    batch_axis: int | None  # the axis whose size followed the batch in every run
    scale: float  # the root mean square of a typical batch
    follows: Sequence[tuple[int, str]] = ()  # each axis whose size followed a dynamic axis of the inputs
    weakness: str | None = None  # why agreeing with it proves little: it is empty, all zero or constant


@dataclass(frozen=True)
class ReferenceFacts:
    """What running the source model showed."""

    batches: list[dict[str, Any]]
    outputs: dict[str, OutputFacts]
    samples: int
    accuracy: float | None
    warnings: list[str]
    samples_hash: str = ""  # of the samples and labels as they were fed
    steps: int = 0  # how many were run with the state fed back
    unlabelled: int = 0  # how many samples have no labels
    classless: int = 0  # how many have none, or only the negative ones that mark padding

    def too_few_labels(self, as_classes: bool) -> str | None:
        """Say so, where only some samples have labels, and a score of those would not stand for the rest."""
        lacking = self.classless if as_classes else self.unlabelled
        if lacking <= _MOST_UNLABELLED * self.samples or lacking == self.samples:
            return None
        return f"only {self.samples - lacking:,} of {self.samples:,} samples have usable `labels`"


def write_batch(folder: Path, number: int, batch: Batch) -> dict[str, Any]:
    """Write a batch, and return its entry for `Facts.batches`."""
    arrays = _joined(batch.inputs, batch.outputs)
    save_arrays(folder / f"{number:05}.npz", arrays if batch.labels is None else {**arrays, "labels": batch.labels})
    return {"role": batch.role, "rows": batch.rows}


def write_step(folder: Path, number: int, inputs: Arrays, outputs: Arrays) -> None:
    save_arrays(folder / f"step-{number:05}.npz", _joined(inputs, outputs))


def _joined(inputs: Arrays, outputs: Arrays) -> Arrays:
    return {f"in/{k}": v for k, v in inputs.items()} | {f"out/{k}": v for k, v in outputs.items()}


def _sides(arrays: Arrays) -> list[Arrays]:
    sides = "in/", "out/"
    return [{name.removeprefix(side): a for name, a in arrays.items() if name.startswith(side)} for side in sides]


def write_facts(
    folder: Path, interface: Interface, ranges: Ranges, facts: ReferenceFacts, profiles: Sequence[Ranges] = ()
) -> None:
    interface.save(folder)
    whole, *stated = ({axis: asdict(sizes) for axis, sizes in part.items()} for part in (ranges, *profiles))
    write_json(folder / _FILE_NAME, {"ranges": whole, "profiles": stated, **asdict(facts)})


class Reference:
    """A folder of batches, with the interface and the ranges that they were made for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        record = read_json(folder / _FILE_NAME)
        self.interface = Interface.load(folder)
        parts = (record.pop("ranges"), *record.pop("profiles", ()))
        self.ranges, *self.profiles = ({axis: Range.from_json(sizes) for axis, sizes in part.items()} for part in parts)
        self.facts = ReferenceFacts(
            **{**record, "outputs": {k: OutputFacts(**v) for k, v in record["outputs"].items()}}
        )
        self.numbers, self.step_numbers = list(range(len(self.facts.batches))), range(self.facts.steps)

    def only(self, numbers: Sequence[int], steps: range | None = None) -> Reference:
        """Return a view of some batches, in this order, and of all steps or some from the start of a sequence."""
        view = copy.copy(self)
        view.numbers, view.step_numbers = list(numbers), self.step_numbers if steps is None else steps
        return view

    def sample_batches(self) -> Iterator[Batch]:
        return self.only([n for n in self.numbers if self.facts.batches[n]["role"] == SAMPLES]).batches()

    def without_tuned(self) -> Reference:
        """Return a view without the `opt` shapes between the first and the last. Only an engine treats those apart."""
        tuned = [n for n in self.numbers if self.facts.batches[n]["role"] == "opt"]
        return self.only([n for n in self.numbers if n not in tuned[1:-1]])

    def distinct(self) -> Iterator[Batch]:
        """Yield the batches, less those that only hold some of the samples again at another size."""
        if not self.ranges.keys() <= {self.interface.batch}:
            return self.without_tuned().batches()
        return self.only([n for n in self.numbers if self.facts.batches[n]["role"] not in RANGE_POINTS]).batches()

    def with_output_axes(self) -> Interface:
        """Return the interface, with the axes of the outputs named as the runs showed them."""
        outputs = []
        for tensor in self.interface.outputs:
            names = dict(self.facts.outputs[tensor.name].follows)
            outputs.append(replace(tensor, shape=tuple(names.get(axis, -1) for axis in range(len(tensor.shape)))))
        return replace(self.interface, outputs=tuple(outputs))

    def steps(self) -> Iterator[list[Arrays]]:
        """Yield each step's outputs, after the inputs that are not the state or the inputs of the step before."""
        return (_sides(load_arrays(self._folder / f"step-{number:05}.npz")) for number in self.step_numbers)

    def sequence_starts(self) -> list[int]:
        steps = zip(self.step_numbers, self.steps(), strict=True)
        return [number for number, (inputs, _) in steps if not self.interface.state.keys().isdisjoint(inputs)]

    def batches(self, most_samples: int | None = None) -> Iterator[Batch]:
        """Yield the batches at the ends of the range, and then the samples."""
        seen = 0
        for number in self.numbers:
            entry = self.facts.batches[number]
            if entry["role"] == SAMPLES:
                if most_samples is not None and seen >= most_samples:
                    return
                seen += entry["rows"]
            arrays = load_arrays(self._folder / f"{number:05}.npz")
            inputs, outputs = _sides(arrays)
            yield Batch(entry["role"], inputs, entry["rows"], arrays.get("labels"), outputs)
