"""From a label image of any superpixel method to a graph, and back to pixels."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from latentsp.graphs.builders import check_count, factor_graph
from latentsp.graphs.graph import Graph


@dataclass(frozen=True, eq=False)
class Superpixels:
    """The regions of an image or a volume, and which of them touch. Build one with `from_image`.

    Attributes:
        index: each pixel's region, from 0 to N - 1; -1 for a pixel in none.
        sizes: (N,) the pixels in each region.
        edges: (E, 2) the regions that touch, the lower number first.
        boundaries: (E,) the number of pairs of pixels across each edge.

    >>> import latentsp as lsp
    >>> regions = lsp.Superpixels.from_image([[5, 5, 9], [7, 7, 9]])
    >>> regions.edges.tolist(), regions.boundaries.tolist()
    ([[0, 1], [0, 2], [1, 2]], [2, 1, 1])
    """

    index: np.ndarray
    sizes: np.ndarray
    edges: np.ndarray
    boundaries: np.ndarray

    @classmethod
    def from_image(cls, segments: ArrayLike) -> "Superpixels":
        """Find the regions of an integer image, as `skimage.segmentation.slic` returns one.

        Args:
            segments: an image or a volume of region numbers. Any numbers will do, and regions keep
                their order. Pixels that are negative or masked are left out. `slic(mask=...)` puts
                0 outside its mask, so give its result as `np.ma.masked_equal(segments, 0)`.

        Returns:
            The `Superpixels`.

        Raises:
            ValueError: if `segments` is not integers with two or three axes.

        >>> import latentsp as lsp
        >>> lsp.Superpixels.from_image([[9, 5, 5, -3]]).index.tolist()
        [[1, 0, 0, -1]]
        """
        image: np.ma.MaskedArray = np.ma.asarray(segments)
        if image.dtype.kind not in "iu" or image.ndim not in (2, 3):
            raise ValueError(
                "segments must be integers with two or three axes; "
                f"got {image.dtype} of shape {image.shape}"
            )
        index, inside = np.full(image.shape, -1, np.int32), (image >= 0).filled(False)
        _, index[inside], sizes = np.unique(
            image.data[inside], return_inverse=True, return_counts=True
        )
        # Along each axis, list the regions of the adjacent pixels that lie in different regions.
        views = (np.moveaxis(index, axis, 0) for axis in range(index.ndim))
        pairs = np.concatenate([np.stack([x[:-1], x[1:]], -1)[x[:-1] != x[1:]] for x in views])
        pairs = np.sort(pairs[(pairs >= 0).all(1)], axis=1)
        edges, boundaries = np.unique(pairs, axis=0, return_counts=True)
        return cls(index, sizes, edges, boundaries)

    def graph(self, num_states: int) -> Graph:
        """The graph of regions that touch.

        Args:
            num_states: of every region.

        Returns:
            A graph with a variable for each region, whose group "edges" has the rows of `edges`.

        Raises:
            ValueError: if `num_states` is not a positive integer.

        >>> import latentsp as lsp
        >>> lsp.Superpixels.from_image([[0, 0, 1]]).graph(4)
        Graph(variables=2, states=4, edges=1)
        """
        counts = np.full(len(self.sizes), check_count("num_states", num_states, 1))
        return factor_graph(counts, {"edges": self.edges})

    def _inside(self, image: ArrayLike) -> np.ma.MaskedArray:
        """The image's values at the pixels that lie in some region, as (pixels, ...)."""
        values: np.ma.MaskedArray = np.ma.asarray(image)
        if values.shape[: self.index.ndim] != self.index.shape:
            raise ValueError(f"expected an image of shape {self.index.shape}; got {values.shape}")
        return values[self.index >= 0]

    def pool(self, image: ArrayLike) -> np.ndarray:
        """Average an image over each region.

        Args:
            image: of the shape of `index`, perhaps with further axes of features. Masked values
                are left out.

        Returns:
            (N, ...) each region's mean. If a region has only masked values, this is a masked array.

        Raises:
            ValueError: if the image has another shape.

        >>> import latentsp as lsp
        >>> lsp.Superpixels.from_image([[0, 0, 1]]).pool([[1, 3, 5]]).tolist()
        [2.0, 5.0]
        """
        values, owners = self._inside(image), self.index[self.index >= 0]
        shape = len(self.sizes), len(owners)
        # A (regions, pixels) matrix of ones, whose product with the values sums each region.
        members = sparse.csr_array((np.ones(len(owners)), (owners, np.arange(len(owners)))), shape)

        def totals(x: np.ndarray) -> np.ndarray:
            flat = x.reshape(len(x), np.prod(x.shape[1:], dtype=int))
            return (members @ flat).reshape(len(self.sizes), *x.shape[1:])

        counts = totals(~np.ma.getmaskarray(values))
        means = totals(values.filled(0)) / np.where(counts > 0, counts, np.nan)
        return means if counts.all() else np.ma.array(means, mask=counts == 0)

    def vote(self, labels: ArrayLike) -> np.ndarray:
        """Give each region its pixels' commonest label.

        Args:
            labels: an integer for each pixel, with -1 or a mask for unknown.

        Returns:
            (N,) labels: the lowest in a tie, and -1 for a region with no known one.

        Raises:
            ValueError: if `labels` has another shape than `index`, or other values.

        >>> import latentsp as lsp
        >>> lsp.Superpixels.from_image([[0, 0, 1]]).vote([[-1, 2, -1]]).tolist()
        [2, -1]
        """
        values, owners = self._inside(labels), self.index[self.index >= 0]
        if values.ndim > 1 or values.dtype.kind not in "iub" or (values < -1).any():
            raise ValueError("labels must be an integer for each pixel, with -1 for unknown")
        is_known = (values >= 0).filled(False)
        known = values.data[is_known]
        # Column k + 1 counts label k. Column 0 stays empty, so a region with no votes gets -1.
        votes = np.zeros((len(self.sizes), int(known.max(initial=0)) + 2), int)
        np.add.at(votes, (owners[is_known], known.astype(int) + 1), 1)
        return votes.argmax(1) - 1

    def to_pixels(self, values: ArrayLike, outside: object = -1) -> np.ndarray:
        """Paint each region's pixels with its value.

        Args:
            values: (N, ...) a row for each region, such as its label or its marginals.
            outside: the value of pixels in no region, or `np.ma.masked`.

        Returns:
            An image of the shape of `index`, with any further axes of `values`. If some values are
            masked, so are their regions' pixels.

        Raises:
            ValueError: if `values` does not have N rows.

        >>> import latentsp as lsp
        >>> lsp.Superpixels.from_image([[0, 0, 1]]).to_pixels(["sky", "sun"]).tolist()
        [['sky', 'sky', 'sun']]
        """
        rows: np.ma.MaskedArray = np.ma.asarray(values)
        if rows.shape[:1] != self.sizes.shape:
            raise ValueError(
                f"expected a row for each of {len(self.sizes)} regions; got {rows.shape}"
            )
        if (self.index < 0).any():
            # Append a row for index -1 to read. Among strings, a number would become a string too.
            if rows.dtype.kind in "US" and not isinstance(outside, str | bytes):
                rows = rows.astype(object)  # type: ignore[assignment]
            last = np.full((1, *rows.shape[1:]), outside)
            rows = np.ma.concatenate([rows, np.ma.array(last, mask=outside is np.ma.masked)])
        return rows[self.index] if np.ma.is_masked(rows) else rows.data[self.index]
