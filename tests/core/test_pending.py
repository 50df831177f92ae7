"""The table of pending sends, against a list."""

import random
import struct

import pytest

from fabric_core.native.memory import borrow
from fabric_core.node.pending import PendingTable


@pytest.mark.parametrize("seed", range(10))
def test_table_agrees_with_a_list_as_it_fills_empties_and_is_reloaded(seed):
    chance, table, model, keys = random.Random(seed), PendingTable(), [], (0, 0)
    for odds in (0.9, 0.2, 0.5, 0.0):
        for _ in range(600):
            if chance.random() < odds:
                keys = tuple(key + chance.randint(1, 3) for key in keys)
                model.append((*keys, chance.choice((-1, 1 << 40))))
                table.add(*model[-1])
                continue
            column = chance.randrange(2)
            wanted = chance.randrange(keys[column] + 2)
            row = next((row for row in model if row[column] >= wanted), None)
            assert table.seek(column, wanted) == (row[column] if row else -1)
            if row:
                assert tuple(map(table.word, range(3))) == row
                table.remove()
                model.remove(row)
        rows = table.dump()
        assert list(struct.iter_unpack("<3q", rows)) == model
        table = PendingTable()
        table.load(borrow(rows))
        assert table.count == len(model)
