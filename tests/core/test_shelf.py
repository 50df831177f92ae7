"""The shelf of unanswered offers, against a dict."""

import random

import pytest

from fabric_core.node.shelf import Shelf


@pytest.mark.parametrize("seed", range(10))
def test_shelf_agrees_with_a_dict_as_it_fills_and_empties(seed):
    chance, shelf, model, key = random.Random(seed), Shelf(), {}, 0
    for odds in (0.9, 0.2, 0.5, 0.0):
        for _ in range(600):
            if chance.random() < odds:
                key += chance.randint(1, 3)
                model[key] = (chance.randint(1, 3), chance.randrange(1 << 40), chance.choice((-1, key)))
                shelf.put(key, *model[key])
            else:
                wanted = chance.choice([*model, chance.randrange(key + 2)])
                row = (shelf.handle, shelf.size, shelf.detail) if shelf.take(wanted) else None
                assert row == model.pop(wanted, None)
                assert not shelf.take(wanted)
        assert shelf.latest(shelf.count, 0) == list(model)
        second = [key for key, (handle, *_) in model.items() if handle == 2]
        assert shelf.latest(len(second), 2) == second
