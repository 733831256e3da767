"""The fixed shape of a worker's batches."""

from dataclasses import dataclass, replace

from distkge.options import TrainOptions


@dataclass(frozen=True)
class BatchShape:
    """A batch is chunks that share negatives, and a chunk is tiles that share a relation."""

    chunks: int
    tiles: int  # in a chunk
    tile_size: int  # 1, unless the model needs its batches grouped by relation
    negatives: int  # of a chunk, on each side; 0 when all entities are used
    own: int  # those of them that are the chunk's own targets
    capacity: int  # the tiles that a step may fill; the rest of the last chunk is padding
    directions: int  # relation rows for each tile: 2 with reciprocal relations, or else 1
    relations: int  # of the graph
    with_cells: bool  # each tile has a second, random relation, for the reconstruction loss
    with_all_relations: bool  # for relation prediction

    @classmethod
    def of(cls, options: TrainOptions, relations: int, workers: int) -> "BatchShape":
        edges = -(-options.batch_size // workers)
        tile_size = min(options.tile_size, edges)
        capacity = -(-edges // tile_size)
        negatives = options.negatives if isinstance(options.negatives, int) else 0
        chunks = -(-capacity // -(-options.chunk_size // tile_size)) if negatives else 1
        tiles = -(-capacity // chunks)
        own = min(tiles * tile_size, negatives - 1, round(options.own_negatives * negatives))
        return cls(
            chunks=chunks,
            tiles=tiles,
            tile_size=tile_size,
            negatives=negatives,
            own=max(0, own),
            capacity=chunks * tiles if own > 0 else capacity,
            directions=1 + options.reciprocal,
            relations=relations,
            with_cells=options.loss == "reconstruction",
            with_all_relations=options.relation_prediction > 0,
        )

    def sliced(self, slices: int) -> "BatchShape":
        """With each chunk cut into slices, which stand as chunks that have the same negatives."""
        tiles, own = -(-self.tiles // slices), self.own * (slices == 1)
        return replace(self, chunks=self.chunks * slices, tiles=tiles, own=own)

    @property
    def chunk_size(self) -> int:
        return self.tiles * self.tile_size

    @property
    def edges(self) -> int:
        return self.chunks * self.chunk_size

    @property
    def draws(self) -> int:
        """The negatives of a step that are drawn from all entities."""
        return 2 * self.chunks * (self.negatives - self.own)

    @property
    def entity_ids(self) -> tuple[int, int, int]:
        """For each chunk and side: the anchors (heads, then tails), followed by the negatives."""
        return self.chunks, 2, self.chunk_size + self.negatives

    @property
    def relation_ids(self) -> tuple[int, int, int]:
        return self.chunks, self.directions, self.tiles * (1 + self.with_cells)

    @property
    def relation_rows(self) -> int:
        """Of the whole relation table."""
        return self.directions * self.relations
