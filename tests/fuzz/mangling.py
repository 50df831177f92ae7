"""Ways to be nearly right."""

EDGES = [0, 1, 2, 255, 1 << 16, (1 << 16) + 1, 1 << 18, 1 << 31, 1 << 32, 1 << 40, 1 << 62, (1 << 63) - 1]
EDGES += [-1, -8, -(1 << 63)]


def word(chance, *likely, odds=0.93):
    """Mostly one of `likely`, so that a run of inputs reaches deep states before it breaks a rule."""
    if likely and chance.random() < odds:
        return chance.choice(likely)
    return chance.choice(EDGES) if chance.random() < 0.7 else chance.getrandbits(chance.randrange(1, 63))


def mangle(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice((1, 1, 2, 6))):
        at = chance.randrange(len(data) + 1)
        match chance.randrange(6):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + chance.randrange(1, 9)]
            case 2:
                data[at:at] = chance.randbytes(chance.randrange(1, 9))
            case 3:
                data[at & ~7 : (at & ~7) + 8] = word(chance).to_bytes(8, "little", signed=True)
            case _:
                data[at : at + 1] = bytes([chance.choice((chance.randrange(256), chance.randrange(4)))])
    return bytes(data)


def slices(chance, data):
    while data:
        cut = chance.choice((len(data), chance.randint(1, len(data))))
        yield data[:cut]
        data = data[cut:]
