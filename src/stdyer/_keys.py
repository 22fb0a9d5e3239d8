"""The names of a result's fields."""

from dataclasses import dataclass

# What `io.read` adds: the sections of a cohort, each unit's name in its own file, and its position in the image.
SECTION_KEY, ID_KEY, PIXELS_KEY = "section", "unit_id", "image_pixels"


@dataclass(frozen=True)
class Keys:
    """Every name that follows from `key_added`, which names the labels in `obs` and the record in `uns`."""

    labels: str

    @property
    def confidence(self) -> str:
        """In `obs`."""
        return f"{self.labels}_confidence"

    @property
    def border_distance(self) -> str:
        """In `obs`."""
        return f"{self.labels}_border_distance"

    @property
    def instance(self) -> str:
        """In `obs`."""
        return f"{self.labels}_instance"

    @property
    def embedding(self) -> str:
        """In `obsm`."""
        return f"X_{self.labels}"

    @property
    def probabilities(self) -> str:
        """In `obsm`."""
        return f"{self.labels}_probabilities"

    @property
    def splits(self) -> str:
        """In `obsm`."""
        return f"{self.labels}_splits"

    @property
    def colors(self) -> str:
        """In `uns`, as scanpy names it."""
        return f"{self.labels}_colors"

    @property
    def dendrogram(self) -> str:
        """In `uns`. scanpy's plots write it."""
        return f"dendrogram_{self.labels}"

    def fields(self) -> list[tuple[str, str]]:
        """The part of an AnnData, and the name, of each field that a fit writes."""
        return [
            ("obs", self.labels),
            ("obs", self.confidence),
            ("obsm", self.embedding),
            ("obsm", self.probabilities),
            ("obsm", self.splits),
            ("uns", self.labels),
            ("uns", self.colors),
        ]
