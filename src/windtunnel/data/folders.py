"""What the names in a user's folder mean: which images there are, of which class, in which split."""

import os
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from windtunnel.config.errors import BadInput, suggest
from windtunnel.data.streaming import Names, checksum
from windtunnel.data.walk import Entry, Tally, Walk, shown

TRAINING = ("train", "training")
TESTING = ("test", "testing", "val", "valid", "validation")  # the first that has classes is used
LAYOUT = "It needs a folder of images for each class, either directly or under both train and test (or val)."


class NoImages(BadInput):
    """Nothing suggests that this was meant as a folder of images."""


@dataclass(frozen=True)
class Listing:
    """Arrays with one entry an image: a million Python objects would take ten times the memory."""

    root: Path
    names: Names
    stamps: NDArray[np.uint64]  # changes when the file is written, replaced or renamed
    labels: NDArray[np.int64]
    in_test: NDArray[np.bool_]  # none is, where the split is ours to make
    classes: tuple[str, ...]
    notices: tuple[str, ...]


def list_folder(root: Path) -> Listing:
    if not root.is_dir():
        problem = f"{root} is a file. If it is an archive, unpack it" if root.exists() else f"there is no folder {root}"
        raise BadInput(f"data.path: {problem}. {LAYOUT}")
    return _Lister(root).listing()


class _Lister:
    def __init__(self, root: Path) -> None:
        self.root, self.walk = root, Walk(root)
        self.text, self.ends, self.stamps = bytearray(), array("q"), array("Q")
        self.runs: list[tuple[str, bool, int]] = []  # a class, whether it is the test set's, and a count
        self.loose, self.nested, self.empty, self.unused = Tally(), Tally(), Tally(), Tally()
        self.said: list[str] = []

    def listing(self) -> Listing:
        top = self._folders_in(self.root)
        if train := self._training_folder(top):
            self._read_splits(train, top)
        else:
            self._read_classes(top, in_test=False)
        classes = self._classes()
        number = {name: label for label, name in enumerate(classes)}
        names, in_test, counts = zip(*self.runs, strict=True)
        return Listing(
            root=self.root,
            names=Names(np.frombuffer(self.text, np.uint8), np.frombuffer(self.ends, np.int64)),
            stamps=np.frombuffer(self.stamps, np.uint64),
            labels=np.repeat([number[name] for name in names], counts),
            in_test=np.repeat(in_test, counts),
            classes=classes,
            notices=(*self.said, *self._notices(classes), *self.walk.notices()),
        )

    def _training_folder(self, top: list[Entry]) -> Entry | None:
        """A class may be called train too, and a split must never be taken for a class."""
        trains = _named(top, TRAINING)
        if len(trains) > 1:
            raise BadInput(f"data.path: {self.root} has both {trains[0].name} and {trains[1].name}. Rename one.")
        if trains and (_named(top, TESTING) or len(top) == 1):
            return trains[0]
        for folder in top:
            if {*TRAINING, *TESTING} & set(re.split("[^a-z]+", folder.name.lower())):
                inside, images = Walk(self.root).look(folder)
                if len(inside) > 1 and not images:
                    raise BadInput(
                        f"data.path: can't tell whether {shown(folder.path)} is a class or a split. Name the splits "
                        "train and test (or val), or put all the class folders into one called train."
                    )
        return None

    def _read_splits(self, train: Entry, top: list[Entry]) -> None:
        if not self._read_classes(self._folders_in(train), in_test=False):
            raise BadInput(f"data.path: {shown(train.path)} has no class folders with images. {LAYOUT}")
        test = next((f for f in _named(top, TESTING) if self._read_classes(self._folders_in(f), in_test=True)), None)
        for folder in top:
            if folder not in (train, test):
                self.unused.add(self.walk.name(folder))
        if self.unused:
            used = f"{train.name} is trained on and {test.name} is the test set" if test else f"{train.name} is read"
            self.said.append(f"Of the folders in data.path, {used}. Not used: {self.unused}.")

    def _folders_in(self, parent: Entry | Path) -> list[Entry]:
        folders, images = self.walk.look(parent)
        for image in images:
            self.loose.add(self.walk.name(image))
        return folders

    def _read_classes(self, folders: list[Entry], in_test: bool) -> bool:
        """Whether there was any image."""
        start, names = len(self.ends), set[str]()
        for folder in folders:
            name, before = shown(folder.name), len(self.ends)
            for inner, images in self.walk.images(folder):
                if inner is not folder:
                    self.nested.add(self.walk.name(inner))
                self._add(images)
            if len(self.ends) == before:
                self.empty.add(self.walk.name(folder))
                continue
            if name in names:
                self.said.append(f"Two folders spell {self.walk.name(folder)} in two ways. They count as one class.")
            names.add(name)
            self.runs.append((name, in_test, len(self.ends) - before))
        return len(self.ends) > start

    def _add(self, images: list[Entry]) -> None:
        for image in images:
            name, stat = os.fsencode(self.walk.relative(image)), image.stat()
            self.text += name
            self.ends.append(len(self.text))
            # With the time of the last change, which `cp -p` and `touch` can't set back.
            self.stamps.append(checksum(b"%b/%d/%d/%d" % (name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)))

    def _classes(self) -> tuple[str, ...]:
        classes = sorted({name for name, in_test, _ in self.runs if not in_test})
        if not classes:
            hints = " ".join([*self._notices(()), *self.walk.notices()])
            raise NoImages(f"data.path: found no class folders with images in {self.root}. {LAYOUT} {hints}".strip())
        if strangers := sorted({name for name, _, _ in self.runs} - {*classes}):
            raise BadInput(
                f"data.path: the test set in {self.root} has classes without training images: {Tally.of(strangers)}."
                f"{suggest(strangers[0], classes)} Give each class the same folder name in both splits."
            )
        if len(classes) == 1:
            raise BadInput(
                f"data.path: {self.root} holds only one class, {classes[0]}, and two or more are needed. "
                "If the class folders are inside that one, point data.path at it."
            )
        return tuple(classes)

    def _notices(self, classes: tuple[str, ...]) -> Iterator[str]:
        if self.loose:
            yield f"Images outside any class folder have no label and are left out: {self.loose}."
        if self.empty:
            yield f"Folders without an image are left out: {self.empty}."
        if self.nested:
            yield f"Images in a subfolder belong to the class folder above it: {self.nested}."
        alike: dict[str, list[str]] = {}
        for name in classes:
            alike.setdefault(name.strip().casefold(), []).append(f'"{name}"')
        if twins := Tally.of(" and ".join(names) for names in alike.values() if len(names) > 1):
            yield f"Names that differ only in case or spaces count as different classes: {twins}."


def _named(folders: list[Entry], names: tuple[str, ...]) -> list[Entry]:
    return [folder for name in names for folder in folders if folder.name.lower() == name]
