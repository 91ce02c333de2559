"""The classes of a draft."""

from dataclasses import dataclass, field
from typing import Any

from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.manifests.manifest import MAX_CLASSES


@dataclass
class DraftClasses:
    classes: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    """Each class's keys, and a comment."""
    ignore: list[Any] = field(default_factory=list)
    label_field: str | None = None
    soft_edges: bool = False
    sparse: bool = False

    def add(self, name: str, comment: str, **keys: Any) -> None:
        """Names are made distinct. A colour that is taken is left out."""
        taken = [keys for keys, _ in self.classes]
        if len(taken) == MAX_CLASSES:
            raise PriorsamError(f"The labels have more than {MAX_CLASSES} classes, which is the limit.")
        names = (name, *(f"{name} {number}" for number in range(2, len(taken) + 2)))
        name = next(name for name in names if all(name != other["name"] for other in taken))
        if any(keys.get("color") == other.get("color") for other in taken):
            keys.pop("color", None)
        self.classes.append(
            ({"name": name} | {key: value for key, value in keys.items() if value is not None}, comment)
        )

    def add_background(self, comment: str, **keys: Any) -> None:
        """As the first class."""
        self.add("background", comment, background=True, **keys)
        self.classes.insert(0, self.classes.pop())
