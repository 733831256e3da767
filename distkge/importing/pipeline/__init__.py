"""From checked triples of names to a dataset, out of core.

    naming: names to provisional ids, in the order of their hashes
    splitting: repeats dropped, valid and test held out
    dealing: final ids, which spread the hubs
    output: edges by grid cell and names by id, to the writer

Each pass scatters rows into the bins of a spill file, and the next reads a few bins at a time.
Only a few numbers for each entity stay in memory.
"""
