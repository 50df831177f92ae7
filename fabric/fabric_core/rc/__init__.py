"""Links over reliable-connected queue pairs, apart from the verbs that drive them."""
